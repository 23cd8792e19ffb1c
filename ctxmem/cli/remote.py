"""Asking a running node, given only the address that its clients use."""

from typing import Any, TypeVar
from urllib.parse import quote

import grpc
from google.protobuf.message import Message

from ctxmem import _native
from ctxmem.addresses import format_address, parse_address
from ctxmem.cli.output import as_plain
from ctxmem.errors import ConnectError, UsageError
from ctxmem.v1 import control_pb2 as pb

TIMEOUT_SECONDS = 5.0

_SERVICE = pb.DESCRIPTOR.services_by_name["Control"].full_name
_CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),  # the data path takes no proxy either
    ("grpc.max_receive_message_length", 64 << 20),
]

Reply = TypeVar("Reply", bound=Message)


def call(
    address: str,
    method: str,
    request: Message,
    reply: type[Reply],
    timeout: float = TIMEOUT_SECONDS,
) -> Reply:
    """Call a method of ctxmem.v1.Control. Raises ConnectError or UsageError."""
    host, port = parse_address(address)
    try:
        control = format_address(host, _native.greet(host, port, TIMEOUT_SECONDS).control_port)
    except _native.Failure as error:
        raise ConnectError(f"no ctxmem node answers at {address}: {error}") from error
    with grpc.insecure_channel(f"dns:///{quote(control, safe='[]:')}", _CHANNEL_OPTIONS) as channel:
        stub = channel.unary_unary(
            f"/{_SERVICE}/{method}", type(request).SerializeToString, reply.FromString
        )
        try:
            answer: Reply = stub(request, timeout=timeout)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                raise UsageError(error.details()) from error
            raise ConnectError(
                f"{method} failed on the node's gRPC port, {control}: {error.details()}"
            ) from error
    return answer


def node_status(address: str) -> dict[str, Any]:
    """What `ctxmem status --json` prints, for one address or a comma-separated list."""
    return {"nodes": [_status_of(one.strip()) for one in address.split(",")]}


def _status_of(address: str) -> dict[str, Any]:
    status = call(address, "GetStatus", pb.GetStatusRequest(), pb.NodeStatus)
    info = status.info
    host = parse_address(address)[0] if info.host in ("0.0.0.0", "::") else info.host
    return {
        "address": format_address(host, info.port),
        "control_address": format_address(host, info.control_port),
        "metrics_url": f"http://{format_address(host, info.metrics_port)}/metrics",
        "version": info.version,
        "tiers": {name: as_plain(tier) for name, tier in sorted(status.tiers.items())},
        "flash_dwpd": status.flash_dwpd,
        "counters": dict(sorted(status.counters.items())),
    }
