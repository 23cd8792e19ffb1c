"""ctxmem in vLLM: a direct KV connector, and a tier below vLLM's own offloading."""

from typing import TYPE_CHECKING, Any

from ctxmem.connectors.engines import load_connector

if TYPE_CHECKING:
    from ctxmem.connectors.vllm.connector import CtxmemConnector
    from ctxmem.connectors.vllm.offloading import CtxmemOffloadingConnector
    from ctxmem.connectors.vllm.tier import CtxmemTier

__all__ = ["CtxmemConnector", "CtxmemOffloadingConnector", "CtxmemTier"]

_MODULES = {
    "CtxmemConnector": "connector",
    "CtxmemOffloadingConnector": "offloading",
    "CtxmemTier": "tier",
}


def __getattr__(name: str) -> Any:
    """Imports a connector only when it is used, since each depends on different parts of vLLM."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return load_connector("vllm", f"{__name__}.{_MODULES[name]}", name)
