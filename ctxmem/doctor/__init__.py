"""The checks of `ctxmem doctor`."""
