"""The calls of the gRPC service ctxmem.v1.Control, named as in control.proto."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np

from ctxmem import _native
from ctxmem.client.arguments import KEY_BYTES, Keys
from ctxmem.client.identity import Identity
from ctxmem.client.keys import salt_digest
from ctxmem.client.session import Action, as_pin_seconds, as_session
from ctxmem.errors import UsageError
from ctxmem.index.manifest import TENANT
from ctxmem.index.selectors import FIELDS, Selector, identity_of
from ctxmem.node.inventory import Inventory
from ctxmem.v1 import control_pb2 as pb

TIERS = ("dram", "flash", "object")
MAX_LOOKUP_KEYS = 131_072
MAX_LOCATE_KEYS = 1024
MAX_LISTED = 500
PURGE_WAIT_SECONDS, MAX_PURGE_WAIT_SECONDS = 60, 3600

_REASONS = {pb.HintRequest.TOOL_CALL: Action.TOOL_CALL, pb.HintRequest.PERSON: Action.PERSON}


class Control:
    """A call that raises UsageError answers INVALID_ARGUMENT."""

    def __init__(
        self,
        store: _native.Store,
        inventory: Inventory,
        info: pb.NodeInfo,
        counters: Callable[[], Mapping[str, int]],
        dwpd: Callable[[], float],
    ) -> None:
        self._store = store
        self._inventory = inventory
        self._dwpd = dwpd
        self._info = info
        self._counters = counters

    def GetNodeInfo(self, request: pb.GetNodeInfoRequest) -> pb.NodeInfo:
        return self._info

    def ListNamespaces(self, request: pb.ListNamespacesRequest) -> pb.ListNamespacesResponse:
        usage: defaultdict[bytes, pb.NamespaceUsage] = defaultdict(pb.NamespaceUsage)
        for group in self._store.groups():
            usage[group.space].blocks += group.blocks
            usage[group.space].bytes += group.bytes
        largest = sorted(usage.items(), key=lambda item: -item[1].bytes)[:MAX_LISTED]
        listed = [
            pb.NamespaceUsage(identity=_identity(space), blocks=used.blocks, bytes=used.bytes)
            for space, used in largest
        ]
        return pb.ListNamespacesResponse(namespaces=listed, total=len(usage))

    def Lookup(self, request: pb.LookupRequest) -> pb.LookupResponse:
        space, keys = _space(request.identity), _keys(request.keys, MAX_LOOKUP_KEYS)
        return pb.LookupResponse(blocks=self._store.lookup(space, keys))

    def Prefetch(self, request: pb.PrefetchRequest) -> pb.PrefetchResponse:
        by_keys = request.HasField("identity")
        if bool(request.session) == by_keys or (request.keys and not by_keys):
            raise UsageError("give either a session, or an identity with keys")
        if request.session:
            blocks = self._steer(request.session, Action.PREFETCH)
        else:
            keys = _keys(request.keys, MAX_LOOKUP_KEYS)
            blocks = self._store.prefetch(_space(request.identity), keys)
        return pb.PrefetchResponse(blocks=blocks)

    def Pin(self, request: pb.PinRequest) -> pb.PinResponse:
        as_session(request.session)
        seconds = as_pin_seconds(request.seconds)
        pinned, blocks = self._store.steer(request.session, Action.PIN, seconds)
        return pb.PinResponse(pinned=pinned, blocks=blocks)

    def Demote(self, request: pb.DemoteRequest) -> pb.DemoteResponse:
        return pb.DemoteResponse(blocks=self._steer(request.session, Action.DEMOTE))

    def Release(self, request: pb.ReleaseRequest) -> pb.ReleaseResponse:
        return pb.ReleaseResponse(blocks=self._steer(request.session, Action.RELEASE))

    def Hint(self, request: pb.HintRequest) -> pb.HintResponse:
        if request.reason not in _REASONS:
            raise UsageError("reason must be TOOL_CALL or PERSON")
        self._steer(request.session, _REASONS[request.reason])
        return pb.HintResponse()

    def ListBlocks(self, request: pb.ListBlocksRequest) -> pb.ListBlocksResponse:
        holdings = self._inventory.holdings([_selector(one) for one in request.selectors])
        largest = sorted(holdings.items(), key=lambda item: -item[1].bytes)[:MAX_LISTED]
        groups = [
            pb.BlockGroup(
                identity=_identity(space),
                session=session.decode(errors="replace"),
                blocks=held.blocks,
                bytes=held.bytes,
                dram_blocks=held.by_tier["dram"],
                flash_blocks=held.by_tier["flash"],
                object_blocks=held.by_tier["object"],
            )
            for (space, session), held in largest
        ]
        return pb.ListBlocksResponse(groups=groups, total=len(holdings))

    def Locate(self, request: pb.LocateRequest) -> pb.LocateResponse:
        if bool(request.keys) == request.HasField("selector"):
            raise UsageError("give either keys or a selector")
        if not request.keys:
            counts = self._inventory.locate(_selector(request.selector))
            return pb.LocateResponse(
                places=[pb.Place(**vars(p), blocks=n) for p, n in counts.items()]
            )
        found = self._inventory.locate_keys(_keys(request.keys, MAX_LOCATE_KEYS))
        places = [
            pb.Place(
                **vars(place),
                blocks=1,
                key=key,
                identity=_identity(origin.space),
                session=origin.session.decode(errors="replace"),
            )
            for key, origin, place in found
        ]
        return pb.LocateResponse(places=places)

    def Purge(self, request: pb.PurgeRequest) -> pb.PurgeResponse:
        if request.wait_seconds > MAX_PURGE_WAIT_SECONDS:
            raise UsageError(f"wait_seconds is at most {MAX_PURGE_WAIT_SECONDS}")
        wait = request.wait_seconds or PURGE_WAIT_SECONDS
        blocks, failures = self._inventory.purge(_selector(request.selector), wait)
        return pb.PurgeResponse(blocks=blocks, failures=failures)

    def GetStatus(self, request: pb.GetStatusRequest) -> pb.NodeStatus:
        counters = self._counters()
        tiers = {tier: _tier_usage(tier, counters) for tier in TIERS}
        return pb.NodeStatus(
            info=self._info, tiers=tiers, counters=counters, flash_dwpd=self._dwpd()
        )

    def _steer(self, session: str, action: Action) -> int:
        as_session(session)
        return self._store.steer(session, action, 0)[1]


def _space(identity: pb.Identity) -> bytes:
    fields = {field.name: getattr(identity, field.name) for field in dataclasses.fields(Identity)}
    return Identity(**fields).encode()


def _identity(space: bytes) -> pb.Identity:
    return pb.Identity(**dataclasses.asdict(identity_of(space)))


def _keys(joined: bytes, limit: int) -> Keys:
    count, rest = divmod(len(joined), KEY_BYTES)
    if rest:
        raise UsageError(f"keys has {len(joined)} bytes, which is not a multiple of {KEY_BYTES}")
    if count > limit:
        raise UsageError(f"this call takes at most {limit} keys, not {count}")
    return np.frombuffer(joined, np.uint8).reshape(count, KEY_BYTES)


def _selector(message: pb.Selector) -> Selector:
    field = next((field for field in FIELDS if getattr(message, field)), None)
    if field is None:
        raise UsageError("a selector needs a session, salt, model or tenant that is not empty")
    value = getattr(message, field)
    if field == "tenant" and value != TENANT:
        raise UsageError(f"there is no tenant {value!r}; the only one is {TENANT!r}")
    return Selector(field, salt_digest(value) if field == "salt" else value.encode())


def _tier_usage(tier: str, counters: Mapping[str, int]) -> pb.TierUsage:
    size = counters.get(f"{tier}_bytes", 0)
    return pb.TierUsage(
        blocks=counters.get(f"{tier}_blocks", 0),
        bytes=size,
        stored_bytes=counters.get(f"{tier}_stored_bytes", size),
        capacity_bytes=counters.get(f"{tier}_capacity_bytes", 0),
    )
