"""Hands what a scheduler's lookups have found to its workers, so that they ask nobody again."""

import zlib
from collections.abc import Iterable, Mapping

from ctxmem.client.namespace import Namespace
from ctxmem.types.arguments import Keys, as_keys, as_parent

# By a checksum of the namespace. Two that collide only make a call ask every node.
Locations = Mapping[int, bytes]


def for_get(shards: Iterable[Namespace], keys: Keys) -> Locations:
    chain = as_keys(keys)
    return _known(
        (shard, shard._connection.native.location_for_get(shard._space, chain))
        for shard in (shards if len(chain) else ())
    )


def for_put(
    shards: Iterable[Namespace], keys: Keys, parent: Keys | None, session: str | None
) -> Locations:
    """The session's next hint then goes only to the nodes of this chain."""
    chain, name = as_keys(keys), (session or "").encode(errors="replace")
    above = None if parent is None else as_parent(parent)
    return _known(
        (s, s._connection.native.location_for_put(s._space, chain, above, s._replicas, name))
        for s in (shards if len(chain) else ())
    )


def adopt(shards: Iterable[Namespace], keys: Keys, locations: Locations) -> None:
    for shard in shards:
        if location := locations.get(zlib.crc32(shard._space)):
            native = shard._connection.native
            native.adopt_location(shard._space, as_keys(keys), location, shard._replicas)


def _known(found: Iterable[tuple[Namespace, bytes]]) -> Locations:
    return {zlib.crc32(shard._space): location for shard, location in found if location}
