"""LMCache's two kinds of remote store. `ctxmem connect lmcache` prints what loads them."""

from typing import TYPE_CHECKING, Any

from ctxmem.connectors.engines import load_connector

if TYPE_CHECKING:
    from ctxmem.connectors.lmcache.l2 import CtxmemL2Adapter
    from ctxmem.connectors.lmcache.remote import CtxmemRemoteConnector

__all__ = ["CtxmemL2Adapter", "CtxmemRemoteConnector"]

_MODULES = {"CtxmemL2Adapter": "l2", "CtxmemRemoteConnector": "remote"}


def __getattr__(name: str) -> Any:
    """Imports a store only when it is used, since each depends on different parts of LMCache."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return load_connector("lmcache", f"{__name__}.{_MODULES[name]}", name)
