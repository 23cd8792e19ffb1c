"""Lets our connectors stand anywhere in a MultiConnector."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

from ctxmem.connectors.vllm.epoch import STAMP_PARAM, Epoch
from ctxmem.connectors.vllm.wrapping import wrap


class CtxmemConnectorMixin:
    """What both of our connectors do about their siblings. It is used in the scheduler."""

    holds_pages = False  # whether its own transfers use vLLM's pages
    has_siblings = False

    @property
    def epoch(self) -> Epoch:
        raise NotImplementedError

    def is_handed_over(self, request: Any) -> bool:
        """Whether a sibling such as NIXL is to load the prompt, which we may then store."""
        params = request.kv_transfer_params
        if not (self.has_siblings and isinstance(params, dict) and params.get("do_remote_prefill")):
            return False
        self.epoch.check_handover(params)
        return True

    def stamped(self, request: Any, answer: dict[str, Any] | None) -> dict[str, Any] | None:
        """Adds to the kv_transfer_params that a prefill engine answers with."""
        params = request.kv_transfer_params
        if self.has_siblings and isinstance(params, dict) and params.get("do_remote_decode"):
            return {**(answer or {}), STAMP_PARAM: self.epoch.stamp()}
        return answer


@dataclass
class _Handshakes(KVConnectorHandshakeMetadata):
    """vLLM gives every child the first child's handshake, but each of ours needs its own."""

    ours: dict[int, Any]  # by the child's position
    others: Any


def ours_in(connector: Any) -> Iterator[Any]:
    if isinstance(connector, CtxmemConnectorMixin):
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
