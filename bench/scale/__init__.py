"""Benchmarks with a real node's numbers of blocks, sessions and clients."""
