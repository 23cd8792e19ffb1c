"""The calls of the gRPC service ctxmem.v1.Control, named as in control.proto."""

import dataclasses
from collections import defaultdict

import numpy as np

from ctxmem import _native
from ctxmem._native import SessionAction
from ctxmem.addresses import format_address, parse_address
from ctxmem.client.prefixes import PrefixFinder
from ctxmem.cluster.drain import Drain
from ctxmem.cluster.gather import MAX_LISTED, lookup_response
from ctxmem.cluster.pages import PageToken
from ctxmem.cluster.repair import Repair
from ctxmem.errors import DeniedError, UsageError
from ctxmem.index.selectors import FIELDS, Selector, identity_of
from ctxmem.node.access import Access, Caller
from ctxmem.node.diagnosis import Diagnosis
from ctxmem.node.inventory import Inventory
from ctxmem.node.neighbours import Neighbours
from ctxmem.node.status import Stats
from ctxmem.types.arguments import KEY_BYTES, Keys
from ctxmem.types.identity import DEFAULT_TENANT, Identity, tenant_of, tenant_suffix
from ctxmem.types.keys import salt_digest
from ctxmem.types.sessions import as_pin_seconds, as_session
from ctxmem.v1 import control_pb2 as pb

MAX_LOOKUP_KEYS = 131_072
MAX_LOCATE_KEYS = 1024
MAX_TURNS = 1000
MAX_LOGGED_NAME = 1024
SEARCH_SECONDS = 2.0
PURGE_WAIT_SECONDS, MAX_PURGE_WAIT_SECONDS = 60, 3600

_GROUP_TOTALS = ("blocks", "bytes", "dram_blocks", "flash_blocks", "object_blocks", "peer_blocks")
_REASONS = {
    pb.HintRequest.TOOL_CALL: SessionAction.TOOL_CALL,
    pb.HintRequest.PERSON: SessionAction.PERSON,
}


class Control:
    """Answers for this node alone, and shows a tenant only what is its own."""

    def __init__(
        self,
        store: _native.Store,
        inventory: Inventory,
        stats: Stats,
        access: Access,
        neighbours: Neighbours,
        drain: Drain,
        repair: Repair,
        diagnosis: Diagnosis,
        info: pb.NodeInfo,
    ) -> None:
        self._store, self._inventory, self._stats, self._info = store, inventory, stats, info
        self._access, self._neighbours, self._drain = access, neighbours, drain
        self._node, self._diagnosis = neighbours.address, diagnosis
        self._repair, self._prefixes = repair, _prefix_finder(store, neighbours)

    def GetNodeInfo(self, request: pb.GetNodeInfoRequest, caller: Caller) -> pb.NodeInfo:
        return self._info

    def ListNamespaces(
        self, request: pb.ListNamespacesRequest, caller: Caller
    ) -> pb.ListNamespacesResponse:
        usage: defaultdict[bytes, pb.NamespaceUsage] = defaultdict(pb.NamespaceUsage)
        for space, totals in self._inventory.namespaces().items():
            if caller.scope in ("", tenant_of(space)):
                usage[space].blocks, usage[space].bytes = totals.blocks, totals.bytes
        for space, (asked, found, asked_ms) in self._store.interests().items():
            if caller.scope in ("", tenant_of(space)):
                usage[space].asked_blocks, usage[space].found_blocks = asked, found
                usage[space].asked_unix_ms = asked_ms
        largest = sorted(usage.items(), key=lambda item: -item[1].bytes)[:MAX_LISTED]
        listed = [
            pb.NamespaceUsage(
                identity=_identity(space),
                blocks=used.blocks,
                bytes=used.bytes,
                asked_blocks=used.asked_blocks,
                found_blocks=used.found_blocks,
                asked_unix_ms=used.asked_unix_ms,
                node=self._node,
                tenant=tenant_of(space),
            )
            for space, used in largest
        ]
        return pb.ListNamespacesResponse(namespaces=listed, total=len(usage))

    def Lookup(self, request: pb.LookupRequest, caller: Caller) -> pb.LookupResponse:
        space, keys = _space(request.identity, caller), _keys(request.keys, MAX_LOOKUP_KEYS)
        present = np.frombuffer(self._store.presence(space, keys, _native.Query.CHAIN), bool)
        return lookup_response(int.from_bytes(np.packbits(present, bitorder="little"), "little"))

    def FindPrefix(self, request: pb.FindPrefixRequest, caller: Caller) -> pb.FindPrefixResponse:
        """Unlike the other calls, this one answers for the whole cluster by itself."""
        joined, ids = request.keys, request.token_ids
        prefix = self._prefixes.find(
            request.model,
            np.fromiter(ids, np.uint32, len(ids)) if ids or not joined else None,
            _keys(joined, MAX_LOOKUP_KEYS) if joined else None,
            request.salt,
            request.prefetch,
            SEARCH_SECONDS,
            tenant_suffix(caller.tenant),
        )
        response = pb.FindPrefixResponse(tokens=prefix.tokens)
        for node, tokens in prefix.holders.items():
            response.holders.add(node=node or self._node, tokens=tokens)
        return response

    def Prefetch(self, request: pb.PrefetchRequest, caller: Caller) -> pb.PrefetchResponse:
        by_keys = request.HasField("identity")
        if bool(request.session) == by_keys or (request.keys and not by_keys):
            raise UsageError("give either a session, or an identity with keys")
        if request.session:
            blocks = self._session_call(caller, request.session, SessionAction.PREFETCH)
        else:
            keys = _keys(request.keys, MAX_LOOKUP_KEYS)
            blocks = self._store.prefetch(_space(request.identity, caller), keys)
        return pb.PrefetchResponse(blocks=blocks)

    def Pin(self, request: pb.PinRequest, caller: Caller) -> pb.PinResponse:
        as_session(request.session)
        seconds = as_pin_seconds(request.seconds)
        pinned, blocks = self._store.session_call(
            tenant_suffix(caller.tenant), request.session, SessionAction.PIN, seconds
        )
        return pb.PinResponse(pinned=pinned, blocks=blocks)

    def Demote(self, request: pb.DemoteRequest, caller: Caller) -> pb.DemoteResponse:
        return pb.DemoteResponse(
            blocks=self._session_call(caller, request.session, SessionAction.DEMOTE)
        )

    def Release(self, request: pb.ReleaseRequest, caller: Caller) -> pb.ReleaseResponse:
        return pb.ReleaseResponse(
            blocks=self._session_call(caller, request.session, SessionAction.RELEASE)
        )

    def Hint(self, request: pb.HintRequest, caller: Caller) -> pb.HintResponse:
        if request.reason not in _REASONS:
            raise UsageError("reason must be TOOL_CALL or PERSON")
        self._session_call(caller, request.session, _REASONS[request.reason])
        return pb.HintResponse()

    def ListBlocks(self, request: pb.ListBlocksRequest, caller: Caller) -> pb.ListBlocksResponse:
        selectors = [self._selector(one, caller) for one in request.selectors]
        own = [Selector("tenant", caller.scope.encode())] if caller.scope else []
        after = PageToken.parse(request.page_token).position_on(self._node)
        page, total = self._inventory.groups(selectors + own, after, MAX_LISTED)
        groups = [
            pb.BlockGroup(
                identity=_identity(group.space),
                session=group.session.decode(errors="replace"),
                **{name: getattr(group.totals, name) for name in _GROUP_TOTALS},
                node=self._node,
                tenant=tenant_of(group.space),
                page_token=str(PageToken(group.totals.bytes, self._node, group.id)),
            )
            for group in page
        ]
        return pb.ListBlocksResponse(groups=groups, total=total)

    def Locate(self, request: pb.LocateRequest, caller: Caller) -> pb.LocateResponse:
        if bool(request.keys) == request.HasField("selector"):
            raise UsageError("give either keys or a selector")
        if not request.keys:
            counts = self._inventory.locate(
                self._selector(request.selector, caller, request.tenant)
            )
            return pb.LocateResponse(
                places=[pb.Place(**vars(p), blocks=n, node=self._node) for p, n in counts.items()]
            )
        scope = self._scope(caller, request.tenant)
        found = self._inventory.locate_keys(_keys(request.keys, MAX_LOCATE_KEYS))
        places = [
            pb.Place(
                **vars(place),
                blocks=1,
                key=key,
                identity=_identity(origin.space),
                session=origin.session.decode(errors="replace"),
                node=self._node,
                tenant=origin.tenant,
            )
            for key, origin, place in found
            if scope in ("", origin.tenant)
        ]
        return pb.LocateResponse(places=places)

    def Purge(self, request: pb.PurgeRequest, caller: Caller) -> pb.PurgeResponse:
        if request.wait_seconds > MAX_PURGE_WAIT_SECONDS:
            raise UsageError(f"wait_seconds is at most {MAX_PURGE_WAIT_SECONDS}")
        wait = request.wait_seconds or PURGE_WAIT_SECONDS
        selector = self._selector(request.selector, caller, request.tenant)
        was_moving = self._is_moving()  # A move may end while the cold tiers are rewritten.
        blocks, (durable, failures) = self._inventory.purge(selector, wait)
        # A tenant's ids are not kept, or its purges would displace those of others.
        if (membership := self._neighbours.membership) and request.id and not caller.scope:
            if durable:
                membership.purges.note_applied(request.id)
            # While etcd is away, every node keeps the purge, in case its coordinator never returns.
            if not durable or (caller.forwarded and membership.problem):
                membership.purges.add(request)
        if self._neighbours.clustered:
            failures = [f"{self._node}, {failure}" for failure in failures]
        moving = was_moving or self._is_moving()
        return pb.PurgeResponse(blocks=blocks, failures=failures, moving=moving)

    def _is_moving(self) -> bool:
        """Whether blocks may be on their way to another node, which may have purged already."""
        return self._drain.closed or self._repair.copying or bool(self._neighbours.backing)

    def GetStatus(self, request: pb.GetStatusRequest, caller: Caller) -> pb.NodeStatus:
        status = self._stats.status(caller)
        status.info.CopyFrom(self._info)
        status.state, status.demote_to = self._drain.progress().state, self._neighbours.backing
        return status

    def GetClusterStatus(self, request: pb.GetStatusRequest, caller: Caller) -> pb.ClusterStatus:
        return pb.ClusterStatus(nodes=[self.GetStatus(request, caller)])

    def Drain(self, request: pb.DrainRequest, caller: Caller) -> pb.DrainResponse:
        if request.action == pb.DrainRequest.START:
            if self._inventory.is_loading():
                raise UsageError(
                    "the node is still loading its drives; repeat this when it is done"
                )
            self._drain.start([self._node, *request.to], str(caller))
        elif request.action == pb.DrainRequest.CANCEL:
            self._drain.cancel()
        return self._drain.progress()

    def Forget(self, request: pb.ForgetRequest, caller: Caller) -> pb.ForgetResponse:
        if self._neighbours.membership is None:
            raise UsageError("only a cluster in etcd has a roster")
        self._neighbours.membership.forget(format_address(*parse_address(request.node)))
        return pb.ForgetResponse()

    def Diagnose(self, request: pb.DiagnoseRequest, caller: Caller) -> pb.DiagnoseResponse:
        response = pb.DiagnoseResponse(findings=self._diagnosis.run())
        for finding in response.findings:
            finding.node = self._node
        return response

    def ListTurns(self, request: pb.ListTurnsRequest, caller: Caller) -> pb.ListTurnsResponse:
        if bool(request.session) == bool(request.ends):
            raise UsageError("give either a session or ends")
        tenant = self._scope(caller, request.tenant) or DEFAULT_TENANT
        if not (caller.tenant or request.tenant or self._access.has_tenant(DEFAULT_TENANT)):
            raise UsageError("--tenant is missing: with the admin token, say whose session it is")
        rows = self._store.turns(tenant_suffix(tenant), request.session, list(request.ends))
        turns = [
            pb.Turn(
                unix_ms=unix_ms,
                identity=_identity(space),
                end=end,
                asked_blocks=asked,
                first_block=first,
                found_blocks=found,
                reason=reason if found < asked else "",
                late_blocks=late,
                lost_blocks=lost,
                node=self._node,
            )
            for space, unix_ms, end, asked, first, found, late, lost, reason in rows[-MAX_TURNS:]
        ]
        return pb.ListTurnsResponse(turns=turns)

    def _session_call(self, caller: Caller, session: str, action: SessionAction) -> int:
        as_session(session)
        return self._store.session_call(tenant_suffix(caller.tenant), session, action, 0)[1]

    def _selector(self, message: pb.Selector, caller: Caller, tenant: str = "") -> Selector:
        self._scope(caller, message.tenant)
        return selector_of(message, self._scope(caller, tenant))

    def _scope(self, caller: Caller, named: str) -> str:
        """The tenant that a call is narrowed to, if any."""
        if caller.scope and named not in ("", caller.scope):
            raise DeniedError("naming another tenant needs the admin token")
        # A tenant that has been removed is still known by its blocks.
        unlisted = named and not (caller.forwarded or self._access.has_tenant(named))
        if unlisted and named not in self._inventory.tenants():
            raise UsageError(f"there is no tenant {named!r} on {self._node}")
        return named or caller.scope


def _prefix_finder(store: _native.Store, neighbours: Neighbours) -> PrefixFinder:
    if neighbours.clustered:
        return PrefixFinder(
            lambda *question: neighbours.cluster_client().list_spaces(*question),
            lambda *question: neighbours.cluster_client().find_prefix(*question),
        )
    return PrefixFinder(
        lambda model, tenant, _: _native.list_spaces(store, model, tenant),
        lambda space, keys, prefetch, _: _native.find_prefix(store, space, keys, prefetch),
    )


def describe_purge(request: pb.PurgeRequest) -> str:
    """A salt is a secret, so it is named by its digest."""
    field = request.selector.WhichOneof("by")
    value = getattr(request.selector, field) if field else ""
    shown = f"digest {salt_digest(value)[:4].hex()}" if field == "salt" else value[:MAX_LOGGED_NAME]
    return f"{field} {shown}" + f" of tenant {request.tenant[:MAX_LOGGED_NAME]}" * bool(
        request.tenant
    )


def selector_of(message: pb.Selector, tenant: str) -> Selector:
    field = next((field for field in FIELDS if getattr(message, field)), None)
    if field is None:
        raise UsageError("a selector needs a session, salt, model or tenant that is not empty")
    value = getattr(message, field)
    return Selector(field, salt_digest(value) if field == "salt" else value.encode(), tenant)


def _space(identity: pb.Identity, caller: Caller) -> bytes:
    fields = {field.name: getattr(identity, field.name) for field in dataclasses.fields(Identity)}
    return Identity(**fields).encode() + tenant_suffix(caller.tenant).encode()


def _identity(space: bytes) -> pb.Identity:
    return pb.Identity(**dataclasses.asdict(identity_of(space)))


def _keys(joined: bytes, limit: int) -> Keys:
    count, rest = divmod(len(joined), KEY_BYTES)
    if rest:
        raise UsageError(f"keys has {len(joined)} bytes, which is not a multiple of {KEY_BYTES}")
    if count > limit:
        raise UsageError(f"this call takes at most {limit} keys, not {count}")
    return np.frombuffer(joined, np.uint8).reshape(count, KEY_BYTES)
