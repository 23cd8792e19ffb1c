"""A HiCache storage backend for SGLang. `ctxmem connect sglang` prints the flags that load it."""

from ctxmem.connectors.engines import interface_of

with interface_of("sglang"):
    from ctxmem.connectors.sglang.storage import CtxmemStorage

__all__ = ["CtxmemStorage"]
