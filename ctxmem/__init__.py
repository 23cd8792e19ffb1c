"""ctxmem keeps an LLM's KV blocks outside the GPU. Start with `connect`."""

from importlib.metadata import version

from ctxmem.client.client import Client, connect
from ctxmem.client.memory import Pages
from ctxmem.client.namespace import Namespace
from ctxmem.client.prefixes import Prefix
from ctxmem.client.results import Pending, Result
from ctxmem.client.session import Session
from ctxmem.credentials import Tls
from ctxmem.errors import ConnectError, Error, UsageError
from ctxmem.types.status import Status

__version__ = version("ctxmem")
__all__ = [
    "Client",
    "ConnectError",
    "Error",
    "Namespace",
    "Pages",
    "Pending",
    "Prefix",
    "Result",
    "Session",
    "Status",
    "Tls",
    "UsageError",
    "connect",
]
