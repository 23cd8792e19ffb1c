"""The calls of the gRPC service ctxmem.v1.Control, named as in control.proto."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np

from ctxmem import _native
from ctxmem.client.arguments import KEY_BYTES
from ctxmem.client.identity import Identity
from ctxmem.errors import UsageError
from ctxmem.v1 import control_pb2 as pb

TIERS = ("dram", "flash", "object")
MAX_LOOKUP_KEYS = 131_072
MAX_LISTED_NAMESPACES = 500


class Control:
    """A call that raises UsageError answers INVALID_ARGUMENT."""

    def __init__(
        self, store: _native.Store, info: pb.NodeInfo, counters: Callable[[], Mapping[str, int]]
    ) -> None:
        self._store = store
        self._info = info
        self._counters = counters

    def GetNodeInfo(self, request: pb.GetNodeInfoRequest) -> pb.NodeInfo:
        return self._info

    def ListNamespaces(self, request: pb.ListNamespacesRequest) -> pb.ListNamespacesResponse:
        usage: defaultdict[bytes, pb.NamespaceUsage] = defaultdict(pb.NamespaceUsage)
        for group in self._store.groups():
            usage[group.space].blocks += group.blocks
            usage[group.space].bytes += group.bytes
        largest = sorted(usage.items(), key=lambda item: -item[1].bytes)[:MAX_LISTED_NAMESPACES]
        listed = [
            pb.NamespaceUsage(identity=_identity(space), blocks=used.blocks, bytes=used.bytes)
            for space, used in largest
        ]
        return pb.ListNamespacesResponse(namespaces=listed, total=len(usage))

    def Lookup(self, request: pb.LookupRequest) -> pb.LookupResponse:
        space, keys = _space(request.identity), request.keys
        count, rest = divmod(len(keys), KEY_BYTES)
        if rest:
            raise UsageError(f"keys has {len(keys)} bytes, which is not a multiple of {KEY_BYTES}")
        if count > MAX_LOOKUP_KEYS:
            raise UsageError(f"a lookup takes at most {MAX_LOOKUP_KEYS} keys, not {count}")
        array = np.frombuffer(keys, np.uint8).reshape(count, KEY_BYTES)
        return pb.LookupResponse(blocks=self._store.lookup(space, array))

    def GetStatus(self, request: pb.GetStatusRequest) -> pb.NodeStatus:
        counters = self._counters()
        tiers = {tier: _tier_usage(tier, counters) for tier in TIERS}
        return pb.NodeStatus(info=self._info, tiers=tiers, counters=counters)


def _space(identity: pb.Identity) -> bytes:
    fields = {field.name: getattr(identity, field.name) for field in dataclasses.fields(Identity)}
    return Identity(**fields).encode()


def _identity(space: bytes) -> pb.Identity:
    return pb.Identity(**dataclasses.asdict(Identity.decode(space)))


def _tier_usage(tier: str, counters: Mapping[str, int]) -> pb.TierUsage:
    size = counters.get(f"{tier}_bytes", 0)
    return pb.TierUsage(
        blocks=counters.get(f"{tier}_blocks", 0),
        bytes=size,
        stored_bytes=counters.get(f"{tier}_stored_bytes", size),
        capacity_bytes=counters.get(f"{tier}_capacity_bytes", 0),
    )
