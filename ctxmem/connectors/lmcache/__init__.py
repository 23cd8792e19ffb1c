"""LMCache's two kinds of remote store. `ctxmem connect lmcache` prints what loads them."""

from ctxmem.connectors.lmcache.l2 import CtxmemL2Adapter
from ctxmem.connectors.lmcache.remote import CtxmemRemoteConnector

__all__ = ["CtxmemL2Adapter", "CtxmemRemoteConnector"]
