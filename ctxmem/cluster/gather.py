"""Asking several nodes at once, and joining their replies into one."""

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
    """Here another node's failure becomes a line in the reply."""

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


def merge(replies: Sequence[Any], missed: Iterable[pb.Missed] = ()) -> Any:
    """There is at least one reply, and its type has the field `missed`."""
    merged = type(replies[0])()
    for reply in replies:
        merged.MergeFrom(reply)
    fields = set(merged.DESCRIPTOR.fields_by_name)
    for name in _COMBINE.keys() & fields:
        combine = max if isinstance(merged, pb.LookupResponse) else _COMBINE[name]
        setattr(merged, name, combine(getattr(reply, name) for reply in replies))
    for name in {"groups", "namespaces"} & fields:
        getattr(merged, name).sort(key=lambda listed: -listed.bytes)
        del getattr(merged, name)[MAX_LISTED:]
    causes = {one.node: one.cause for one in (*merged.missed, *missed)}
    del merged.missed[:]
    merged.missed.extend(pb.Missed(node=node, cause=causes[node]) for node in sorted(causes))
    return merged
