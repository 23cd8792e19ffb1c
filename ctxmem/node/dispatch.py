"""Takes a call from its token to its answer: checks the caller, and asks the whole cluster."""

import contextlib
import secrets
import threading
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from google.protobuf.message import Message

from ctxmem import audit
from ctxmem.cluster import gather, purge_log
from ctxmem.credentials import Credentials
from ctxmem.errors import DeniedError, Error
from ctxmem.node.access import Access, Caller, Role
from ctxmem.node.control import PURGE_WAIT_SECONDS, Control, describe_purge
from ctxmem.node.neighbours import Neighbours
from ctxmem.v1 import control_pb2 as pb

# A call that waits for other nodes holds a gRPC thread. This limit leaves threads free for the
# calls of those nodes, which may be waiting for this one.
MAX_GATHERINGS = 48
QUICK_SECONDS, WALK_SECONDS = 2, 50
PURGE_SLACK_SECONDS = 30

_WATCHERS = Role.TENANT | Role.MONITOR | Role.ADMIN
_QUICK = ("Lookup", "FindPrefix", "Prefetch", "Pin", "Demote", "Release", "Hint")
_DRAIN_ACTIONS = {pb.DrainRequest.START: "start", pb.DrainRequest.CANCEL: "cancel"}
_WHO_MAY = {
    **dict.fromkeys(("GetNodeInfo", "GetStatus", "GetClusterStatus"), _WATCHERS),
    **dict.fromkeys(
        ("ListNamespaces", "ListBlocks", "Locate", "ListTurns", "Purge"), Role.TENANT | Role.ADMIN
    ),
    **dict.fromkeys(_QUICK, Role.TENANT),
    **dict.fromkeys(("Drain", "Forget", "Diagnose"), Role.ADMIN),
}


class BusyError(Error):
    """Too many calls wait for other nodes."""


class Dispatcher:
    def __init__(self, control: Control, neighbours: Neighbours, access: Access) -> None:
        self._control, self._neighbours, self._access = control, neighbours, access
        self.address = neighbours.address
        self._lock = threading.Lock()
        self._gatherings: Counter[str] = Counter()  # by tenant; the operators' is empty
        self._recorded: Counter[str] = Counter()  # each tenant's purges since one missed nobody

    def answer(
        self, method: str, request: Message, caller: Caller, token: str, skip: Collection[str]
    ) -> Message:
        caller = caller._replace(forwarded="*" in skip)
        what = _audited(request)
        try:
            reply = self._answer(method, request, caller, token, skip)
        except Error as error:
            if what:
                audit.record(method.lower(), str(caller), what, 0, f"refused: {error}")
            raise
        if what:
            audit.record(method.lower(), str(caller), what, *_outcome(reply))
        return reply

    def _answer(
        self, method: str, request: Message, caller: Caller, token: str, skip: Collection[str]
    ) -> Message:
        if not caller.role & _WHO_MAY[method]:
            needed = "a tenant's" if method in _QUICK else "the admin"
            raise DeniedError(f"{method} needs {needed} token")
        if not isinstance(request, pb.PurgeRequest):
            reply: Message = self._gather(method, request, caller, token, skip)
            return reply
        with contextlib.ExitStack() as stack:
            if caller.scope:
                _narrow_to_tenant(request, caller.scope)
                stack.enter_context(self._gathering(caller.scope))
            if caller.forwarded:
                return self._control.Purge(request, caller)
            return self._purge(request, caller, token, skip)

    def _gather(
        self, method: str, request: Any, caller: Caller, token: str, skip: Collection[str]
    ) -> Any:
        """Asks this node and the others, which each check the caller's token themselves."""
        own = getattr(self._control, method)(request, caller)
        neighbours, quick = self._neighbours, method in _QUICK
        if "*" in skip or not neighbours.clustered or not hasattr(own, "missed"):
            return own
        # A node without a lease is asked too, since it may only have lost its link to etcd.
        others = [a for a in neighbours.others + neighbours.absent if a not in skip]
        unasked = [a for a in others if quick and a in neighbours.absent]
        credentials = Credentials(token, neighbours.tls)
        timeout = QUICK_SECONDS if quick else WALK_SECONDS
        if method == "Purge":
            timeout = (request.wait_seconds or PURGE_WAIT_SECONDS) + PURGE_SLACK_SECONDS

        def ask(address: str) -> Any:
            return neighbours.channels.call(
                address, credentials, method, request, type(own), timeout
            )

        with self._gathering(caller.scope):
            replies, missed = gather.ask_each([a for a in others if a not in unasked], ask)
        missed += [pb.Missed(node=address, cause="its lease has ended") for address in unasked]
        return gather.merge([own, *replies], missed, request)

    @contextlib.contextmanager
    def _gathering(self, tenant: str) -> Iterator[None]:
        """A tenant leaves at least as many places free as it has taken, so it locks nobody out."""
        with self._lock:
            free = MAX_GATHERINGS - self._gatherings.total()
            if free <= (self._gatherings[tenant] if tenant else 0):
                raise BusyError("too many calls are waiting for other nodes already")
            self._gatherings[tenant] += 1
        try:
            yield
        finally:
            with self._lock:
                self._gatherings[tenant] -= 1

    def _purge(
        self, request: pb.PurgeRequest, caller: Caller, token: str, skip: Collection[str]
    ) -> pb.PurgeResponse:
        membership = self._neighbours.membership
        request.id = secrets.token_hex(8)
        if membership:
            membership.step()  # a node may have joined this moment
        reply: pb.PurgeResponse = self._gather("Purge", request, caller, token, skip)
        if reply.moving:
            # A block may have landed on a node after its first round.
            missed, blocks = list(reply.missed), reply.blocks
            skip = [*skip, *(one.node for one in missed)]
            reply = gather.merge([self._gather("Purge", request, caller, token, skip)], missed)
            reply.blocks += blocks
        missed_any = bool(reply.missed or (membership and membership.problem))
        if membership and self._is_to_be_recorded(caller.scope, missed_any):
            membership.purges.add(request)
            membership.step()
            reply.recorded = membership.problem is None
            if membership.problem:
                reply.failures.append(
                    f"etcd ({membership.problem}): nodes that are away learn of the purge "
                    "only once this node reaches etcd again, or another that has applied it"
                )
        return reply

    def _is_to_be_recorded(self, tenant: str, missed_any: bool) -> bool:
        """A node that has missed too many purges erases everything, so tenants get only half."""
        nodes = 1 + len(self._neighbours.others) + len(self._neighbours.absent)
        allowed = max(1, purge_log.KEPT // (2 * self._access.tenants * nodes))
        with self._lock:
            self._recorded[tenant] = self._recorded[tenant] + 1 if missed_any else 0
            return missed_any and (not tenant or self._recorded[tenant] <= allowed)


def _narrow_to_tenant(request: pb.PurgeRequest, tenant: str) -> None:
    """The request may be applied later from etcd, where it has no caller."""
    if request.selector.WhichOneof("by") not in ("session", "salt"):
        raise DeniedError("a tenant purges by session or by salt; the rest needs the admin token")
    request.tenant = request.tenant or tenant
    request.wait_seconds = min(request.wait_seconds, PURGE_WAIT_SECONDS)


def _audited(request: Message) -> str:
    """What the call acts on, if it leaves an audit line."""
    if isinstance(request, pb.PurgeRequest):
        return describe_purge(request)
    if isinstance(request, pb.ForgetRequest):
        return f"node {request.node[:300]}"
    if isinstance(request, pb.DrainRequest) and request.action in _DRAIN_ACTIONS:
        return _DRAIN_ACTIONS[request.action]
    return ""


def _outcome(reply: Message) -> tuple[int, str]:
    if isinstance(reply, pb.DrainResponse):
        return 0, str(pb.DrainResponse.State.Name(reply.state)).lower()
    if not isinstance(reply, pb.PurgeResponse):
        return 1, "ok"
    problems = [*reply.failures, *(f"missed {one.node}" for one in reply.missed)]
    return reply.blocks, f"incomplete: {'; '.join(problems)}" if problems else "ok"
