"""ctxmem keeps an LLM's KV blocks outside the GPU. Start with `connect`."""

from importlib.metadata import version

from ctxmem.client.client import Client, connect
from ctxmem.client.credentials import Tls
from ctxmem.client.memory import Pages
from ctxmem.client.namespace import Namespace
from ctxmem.client.results import Pending, Result, Status
from ctxmem.client.session import Session
from ctxmem.errors import ConnectError, Error, UsageError

__version__ = version("ctxmem")
__all__ = [
    "Client",
    "ConnectError",
    "Error",
    "Namespace",
    "Pages",
    "Pending",
    "Result",
    "Session",
    "Status",
    "Tls",
    "UsageError",
    "connect",
]
