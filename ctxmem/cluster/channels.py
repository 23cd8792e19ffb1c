"""A node's gRPC channels to the others, which stay open from one call to the next."""

import threading
from collections.abc import Collection
from typing import NamedTuple

import grpc
from google.protobuf.message import Message

from ctxmem.cluster.remote import Remote, Reply, UnreachableError, invoke
from ctxmem.credentials import Credentials


class _Link(NamedTuple):
    remote: Remote
    channel: grpc.Channel


class Channels:
    """Thread-safe. Each call carries its own caller's token."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._links: dict[str, _Link] = {}

    def call(
        self,
        address: str,
        credentials: Credentials,
        method: str,
        request: Message,
        reply: type[Reply],
        timeout: float,
        greet_first: bool,
    ) -> Reply:
        """Asks that node alone. A greeting finds it frozen sooner than a long `timeout` would."""

        def ask(link: _Link) -> Reply:
            call = method, request, reply, timeout, ["*"], link.remote.cluster_name
            return invoke(link.channel, link.remote, credentials.token, *call)

        known = self._links.get(address)
        greeted = Remote(address, credentials) if greet_first or not known else None
        if known:
            try:
                return ask(known)
            except UnreachableError:  # The node may have restarted, and on another port.
                self._drop(address, known)
        remote = greeted or Remote(address, credentials)
        fresh = _Link(remote, remote.open_channel())
        with self._lock:
            link = self._links.setdefault(address, fresh)
        if link is not fresh:
            fresh.channel.close()
        return ask(link)

    def keep_only(self, addresses: Collection[str]) -> None:
        for address, link in list(self._links.items()):
            if address not in addresses:
                self._drop(address, link)

    def _drop(self, address: str, link: _Link) -> None:
        with self._lock:
            if self._links.get(address) is link:
                del self._links[address]
        link.channel.close()
