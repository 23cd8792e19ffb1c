"""Workloads for a node, and the tools that measure it under them."""
