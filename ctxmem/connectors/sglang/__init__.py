"""A HiCache storage backend for SGLang. `ctxmem connect sglang` prints the flags that load it."""

from ctxmem.connectors.sglang.storage import CtxmemStorage

__all__ = ["CtxmemStorage"]
