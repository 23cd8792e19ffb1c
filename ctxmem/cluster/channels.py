"""A node's gRPC channels to the others, which stay open from one call to the next."""

import threading
from collections.abc import Collection
from typing import NamedTuple

import grpc
from google.protobuf.message import Message

from ctxmem.cluster.remote import GREETING_SECONDS, Remote, Reply, UnreachableError, invoke
from ctxmem.credentials import Credentials
from ctxmem.errors import ConnectError
from ctxmem.v1 import control_pb2 as pb

CHECK_SECONDS = 1.0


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
    ) -> Reply:
        """Asks that node alone."""

        def ask(link: _Link) -> Reply:
            call = method, request, reply, timeout, ["*"], link.remote.cluster_name
            return invoke(link.channel, link.remote, credentials.token, *call)

        if known := self._links.get(address):
            if timeout <= GREETING_SECONDS or _is_alive(known, credentials.token):
                try:
                    return ask(known)
                except UnreachableError:
                    pass
                except ConnectError:
                    self._drop(address, known)
                    raise
            self._drop(address, known)  # The node may have restarted, and on another port.
        remote = Remote(address, credentials)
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


def _is_alive(link: _Link, token: str) -> bool:
    """A channel to a node that is frozen or cut off would hold a call for its whole timeout."""
    question = "GetNodeInfo", pb.GetNodeInfoRequest(), pb.NodeInfo, CHECK_SECONDS, ()
    try:
        invoke(link.channel, link.remote, token, *question, link.remote.cluster_name)
    except ConnectError:
        return False
    return True
