"""Sends a block to a node and back: over each transport, and through its first tier."""

import os
import secrets
import time
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

import ctxmem
from ctxmem.client.client import open_client
from ctxmem.cluster.remote import Remote
from ctxmem.credentials import Credentials
from ctxmem.types.findings import failed, ok, warning
from ctxmem.v1 import control_pb2 as pb

MODEL = "ctxmem/doctor"
BLOCK_BYTES = 256 << 10
TTL_SECONDS = 60
TIMEOUT_SECONDS = 10

_REMEDIES = {
    "tcp": "open the node's port in the firewall, and compare the MTUs on the way",
    "rdma": "compare the GIDs and MTUs of both hosts, and let UDP port 4791 through",
    "shm": "run the engine in the node's network namespace: `--network host` for a container",
}
_NAME_THE_TENANT = (
    "run the engine as the node's user, or add its tenant to dram_readers in the node's settings, "
    'which lets it read all of the DRAM; a node without tenants calls everyone "default"'
)
_REFUSALS = "see `ctxmem status` for a drain or a full quota, and the node's log"


class _RoundTrip:
    def __init__(self, client: ctxmem.Client) -> None:
        self._client, self.session = client, f"doctor-{secrets.token_hex(8)}"
        self._cache = client.namespace(MODEL, "uint8", 1, BLOCK_BYTES, group="probe")
        self.keys = np.frombuffer(os.urandom(16), np.uint8).reshape(1, 16)
        self._sent = client.alloc(BLOCK_BYTES)
        self._sent[:] = np.frombuffer(os.urandom(BLOCK_BYTES), np.uint8)

    def put(self) -> str | None:
        """Returns what went wrong, or None. So does `get`."""
        result = self._cache.put(self.keys, self._sent, session=self.session, ttl=TTL_SECONDS)
        return _problem("put", result)

    def get(self, received: NDArray[np.uint8] | None = None) -> str | None:
        received = self._client.alloc(BLOCK_BYTES) if received is None else received
        if problem := _problem("get", self._cache.get(self.keys, received)):
            return problem
        return None if np.array_equal(received, self._sent) else "other bytes came back"


def require_tenant(address: str, credentials: Credentials) -> None:
    """Raises DeniedError for a token that cannot send blocks."""
    nothing = pb.LookupRequest(identity=pb.Identity(model=MODEL, block_tokens=1, block_bytes=1))
    Remote(address, credentials).call("Lookup", nothing, pb.LookupResponse, TIMEOUT_SECONDS, ["*"])


def check_node(
    address: str, status: pb.NodeStatus, credentials: Credentials, has_rdma: bool
) -> Iterator[pb.Finding]:
    """`has_rdma` says whether this host, not the node, has RDMA."""
    for transport in ("tcp", "shm", "rdma"):
        if transport == "rdma" and not (has_rdma and status.info.rdma):
            continue
        try:
            with _connect(address, transport, credentials) as client:
                trip = _RoundTrip(client)
                if problem := trip.put():
                    yield failed(transport, problem, _REFUSALS)
                elif problem := trip.get():
                    yield failed(transport, problem, _REMEDIES[transport])
                else:
                    yield ok(transport, "a block went there and back")
                    if transport == "shm":
                        yield _check_one_copy(client, trip)
        except ctxmem.Error as error:
            # Shared memory fails for every node on another host, so its failure is reported only
            # for a loopback address.
            if transport != "shm":
                yield failed(transport, str(error), _REMEDIES[transport])
            elif address.startswith(("127.", "[::1]", "localhost:")):
                yield warning(transport, str(error), _REMEDIES[transport])
    tiers = [tier for tier in ("flash", "object") if status.tiers[tier].capacity_bytes]
    if tier := "peer" if status.demote_to else next(iter(tiers), None):
        check = f"{tier} tier"
        try:
            problem = _through_tier(address, credentials)
        except ctxmem.Error as error:
            problem = str(error)
        if problem:
            yield failed(check, problem, "see the node's log, and `ctxmem status` for its dwpd")
        else:
            yield ok(check, "a block was written, left DRAM and was read back")


def _check_one_copy(client: ctxmem.Client, trip: _RoundTrip) -> pb.Finding:
    """Gets the block into ordinary memory, as an engine does. The answer holds for this user."""
    check, user = "one copy", f"user {os.geteuid()}"
    if problem := trip.get(np.empty(BLOCK_BYTES, np.uint8)):
        return failed(check, problem, "see the node's log")
    if not client.counters()["mapped_bytes"]:
        detail = f"{user} cannot map the node's DRAM, so its gets take a second copy"
        return warning(check, detail, _NAME_THE_TENANT)
    return ok(
        check,
        f"{user} copies straight from the node's DRAM; "
        "an engine under another user may need its tenant in dram_readers",
    )


def _through_tier(address: str, credentials: Credentials) -> str | None:
    with _connect(address, "auto", credentials) as client:
        trip = _RoundTrip(client)
        if problem := trip.put():
            return problem
        if not client.flush(deadline=TIMEOUT_SECONDS):
            return "the block was not written"
        client.session(trip.session).demote()
        node, request = Remote(address, credentials), pb.LocateRequest(keys=trip.keys.tobytes())
        give_up = time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < give_up:
            places = node.call("Locate", request, pb.LocateResponse, TIMEOUT_SECONDS, ["*"]).places
            if all(place.tier != "dram" for place in places):
                return trip.get()
            time.sleep(0.05)
        return "the block did not leave DRAM"


def _connect(address: str, transport: str, credentials: Credentials) -> ctxmem.Client:
    return open_client(
        address, transport, credentials, TIMEOUT_SECONDS, follow=False, diagnostic=True
    )


def _problem(call: str, result: ctxmem.Result) -> str | None:
    return None if result.ok.all() else f"the {call} gave {ctxmem.Status(result.status[0]).name}"
