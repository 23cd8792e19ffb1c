"""Calling a node's control plane, given only the address that its clients use."""

import ssl
from collections.abc import Collection
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import grpc
from google.protobuf.message import Message

from ctxmem import _native
from ctxmem.addresses import format_address, parse_address
from ctxmem.client.ports import wrong_port
from ctxmem.credentials import Credentials, Tls
from ctxmem.errors import ConnectError, DeniedError, UsageError
from ctxmem.v1 import control_pb2 as pb

GREETING_SECONDS = 2.0
# The gRPC metadata key that lists members which the node need not ask; `*` means all of them.
SKIP = "ctxmem-skip"
# The key that names the node that is meant, since another may have taken over its gRPC port.
MEANT_FOR = "ctxmem-node"

_SERVICE = pb.DESCRIPTOR.services_by_name["Control"].full_name
_CHANNEL_OPTIONS: list[tuple[str, object]] = [
    ("grpc.enable_http_proxy", 0),  # the data path takes no proxy either
    ("grpc.max_receive_message_length", 64 << 20),
    ("grpc.use_local_subchannel_pool", 1),  # or a new channel would wait out an old one's back-off
]
_CALLER_ERRORS = {
    grpc.StatusCode.INVALID_ARGUMENT: UsageError,
    grpc.StatusCode.UNAUTHENTICATED: UsageError,
    grpc.StatusCode.PERMISSION_DENIED: DeniedError,
}

Reply = TypeVar("Reply", bound=Message)


class UnreachableError(ConnectError):
    """The gRPC channel has no connection to the node."""


class Remote:
    """A node that has answered a handshake. Failures raise ConnectError or UsageError."""

    def __init__(
        self, address: str, credentials: Credentials, timeout: float = GREETING_SECONDS
    ) -> None:
        self.address, self._credentials = address, credentials
        self.host, port = parse_address(address)
        tls = credentials.native_tls()
        try:
            welcome = _native.greet(self.host, port, credentials.token, tls, timeout)
        except _native.Failure as error:
            mix_up = wrong_port(self.host, port, credentials.tls, str(error))
            cause = f"{error}; {mix_up}" if mix_up else error
            raise ConnectError(f"cannot connect to {address}: {cause}") from error
        self.control = format_address(self.host, welcome.control_port)
        self.cluster_name = welcome.name.decode(errors="replace")
        self.name = self.cluster_name or address
        self.members = {member.decode(errors="replace") for member in welcome.members}

    def call(
        self,
        method: str,
        request: Message,
        reply: type[Reply],
        timeout: float,
        skip: Collection[str] = (),
    ) -> Reply:
        with self.open_channel() as channel:
            token = self._credentials.token
            return invoke(channel, self, token, method, request, reply, timeout, skip)

    def open_channel(self) -> grpc.Channel:
        target = f"dns:///{quote(self.control, safe='[]:')}"
        if (tls := self._credentials.tls) is None:
            return grpc.insecure_channel(target, _CHANNEL_OPTIONS)
        named = [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
        return grpc.secure_channel(target, _channel_credentials(tls), _CHANNEL_OPTIONS + named)


def invoke(
    channel: grpc.Channel,
    remote: Remote,
    token: str,
    method: str,
    request: Message,
    reply: type[Reply],
    timeout: float,
    skip: Collection[str],
    meant_for: str = "",
) -> Reply:
    stub = channel.unary_unary(
        f"/{_SERVICE}/{method}", type(request).SerializeToString, reply.FromString
    )
    metadata = {
        "authorization": token and f"Bearer {token}",
        SKIP: quote(",".join(skip), safe=",:[]*"),
        MEANT_FOR: quote(meant_for),
    }
    try:
        sent = tuple((name, value) for name, value in metadata.items() if value)
        answer: Reply = stub(request, timeout=timeout, metadata=sent)
    except grpc.RpcError as error:
        if error.code() in _CALLER_ERRORS:
            raise _CALLER_ERRORS[error.code()](error.details()) from error
        lost = error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
        raise (UnreachableError if lost else ConnectError)(
            f"{method} failed on the node's gRPC port, {remote.control}: {error.details()}"
        ) from error
    except ValueError as error:  # Another thread has closed the channel.
        raise UnreachableError(f"{method} failed on {remote.control}: {error}") from error
    return answer


def _channel_credentials(tls: Tls) -> grpc.ChannelCredentials:
    # Name the system's CA file, since gRPC would otherwise use its own bundled roots.
    files = tls.ca or ssl.get_default_verify_paths().cafile, tls.key, tls.cert
    return grpc.ssl_channel_credentials(*(Path(f).read_bytes() if f else None for f in files))
