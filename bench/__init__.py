"""Benchmarks of ctxmem beside its peers. Run them from the root of the checkout."""
