"""Asking several nodes at once, and joining their replies into one."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ctxmem.errors import Error
from ctxmem.v1 import control_pb2 as pb

T = TypeVar("T")

MAX_LISTED = 500
MAX_THREADS = 64

# How a reply's scalar fields combine. Lists are joined.
_COMBINE: dict[str, Callable[[Iterable[Any]], Any]] = {
    "blocks": sum,
    "total": sum,
    "pinned": all,
    "moving": any,
    "recorded": any,
}


def ask_each(addresses: Sequence[str], ask: Callable[[str], T]) -> tuple[list[T], list[pb.Missed]]:
    """Returns the answers, and for each node that failed the cause."""

    def attempt(address: str) -> T | pb.Missed:
        try:
            return ask(address)
        except Error as error:
            cause = str(error).removeprefix(f"cannot connect to {address}: ")
            return pb.Missed(node=address, cause=cause)

    with ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="gather") as pool:
        outcomes = list(pool.map(attempt, addresses))
    return (
        [one for one in outcomes if not isinstance(one, pb.Missed)],
        [one for one in outcomes if isinstance(one, pb.Missed)],
    )


def lookup_response(present: int) -> pb.LookupResponse:
    """Bit i of `present` says whether the i-th block is stored."""
    first_missing = (~present & (present + 1)).bit_length() - 1
    bitmap = present.to_bytes((present.bit_length() + 7) // 8, "little")
    return pb.LookupResponse(blocks=first_missing, present=bitmap)


def _present_in(reply: pb.LookupResponse) -> int:
    """A node of the first release reports only its prefix."""
    return int.from_bytes(reply.present, "little") | ((1 << reply.blocks) - 1)


def merge(replies: Sequence[Any], missed: Iterable[pb.Missed] = (), request: object = None) -> Any:
    """Joins one or more replies of a type that has the field `missed`."""
    merged = type(replies[0])()
    for reply in replies:
        merged.MergeFrom(reply)
    fields = set(merged.DESCRIPTOR.fields_by_name)
    for name in _COMBINE.keys() & fields:
        setattr(merged, name, _COMBINE[name](getattr(reply, name) for reply in replies))
    if isinstance(merged, pb.LookupResponse):
        # As a client does, this joins a chain whose blocks lie on several nodes.
        joined = lookup_response(functools.reduce(operator.or_, map(_present_in, replies)))
        merged.blocks, merged.present = joined.blocks, joined.present
    if isinstance(request, pb.ListBlocksRequest) and request.page_token:
        # A node of the first release has no tokens, and sends its first page again.
        paged = [group for reply in replies for group in reply.groups if group.page_token]
        del merged.groups[:]
        merged.groups.extend(paged)
    for name in {"groups", "namespaces"} & fields:
        # The sort is stable, so this is the order that a PageToken assumes.
        getattr(merged, name).sort(key=lambda listed: (-listed.bytes, listed.node))
        del getattr(merged, name)[MAX_LISTED:]
    causes = {one.node: one.cause for one in (*merged.missed, *missed)}
    del merged.missed[:]
    merged.missed.extend(pb.Missed(node=node, cause=causes[node]) for node in sorted(causes))
    return merged
