"""Requests for prefixes, read from a file or generated."""
