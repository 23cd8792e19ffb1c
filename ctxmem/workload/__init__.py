"""Loads to put on a node, and how to measure it under them."""
