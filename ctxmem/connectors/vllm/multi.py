"""Lets our connectors stand anywhere in a MultiConnector."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

from ctxmem.connectors.vllm.wrapping import wrap


class Ours:
    """Marks a connector of ctxmem's."""

    holds_pages = False  # whether its own transfers use vLLM's pages
    has_siblings = False


@dataclass
class _Handshakes(KVConnectorHandshakeMetadata):
    """vLLM gives every child the first child's handshake, but each of ours needs its own."""

    ours: dict[int, Any]  # by the child's position
    others: Any


def ours_in(connector: Any) -> Iterator[Any]:
    if isinstance(connector, Ours):
        yield connector
    for child in getattr(connector, "sub_connectors", ()):
        yield from ours_in(child)


def wrap_multi_connector() -> None:
    wrap(MultiConnector, "get_handshake_metadata", _collect)
    wrap(MultiConnector, "set_xfer_handshake_metadata_pp_aware", _deliver)


def _collect(method: Callable[..., Any], multi: Any) -> Any:
    if not any(ours_in(multi)):
        return method(multi)
    handshakes = _Handshakes({}, None)
    for position, child in enumerate(multi.sub_connectors):
        if any(ours_in(child)):
            handshakes.ours[position] = child.get_handshake_metadata()
        elif handshakes.others is None:
            handshakes.others = child.get_handshake_metadata()
    return handshakes


def _deliver(method: Callable[..., Any], multi: Any, by_rank: dict[Any, Any]) -> None:
    if not any(ours_in(multi)):
        method(multi, by_rank)
        return
    for connector in ours_in(multi):
        connector.has_siblings |= len(multi.sub_connectors) > 1
    for position, child in enumerate(multi.sub_connectors):
        own = {rank: each.ours.get(position, each.others) for rank, each in by_rank.items()}
        if own := {rank: each for rank, each in own.items() if each is not None}:
            child.set_xfer_handshake_metadata_pp_aware(own)
