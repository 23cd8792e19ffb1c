"""The checks that only a running node can make: as its user, under its limits, on its volumes."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from ctxmem import _native
from ctxmem.node.certificates import Certificates
from ctxmem.node.config import Config
from ctxmem.node.host_checks import check_host
from ctxmem.node.index_limit import check_index
from ctxmem.node.neighbours import Neighbours
from ctxmem.tiers.bucket import Bucket
from ctxmem.tiers.buffers import Scratch
from ctxmem.tiers.volume import KINDS, Volume
from ctxmem.types.findings import failed, ok, warning
from ctxmem.v1.control_pb2 import Finding, NodeInfo

PROBE_FILE = "doctor.probe"
PROBE_BYTES = 256 << 10
TIMEOUT_SECONDS = 30

_REMEDIES = {
    "flash": "check the drive with dmesg and smartctl, and that it is mounted and writable",
    "object": "check the bucket, and the address and credentials in the node's environment",
}


class Diagnosis:
    def __init__(
        self,
        config: Callable[[], Config],
        certificates: Callable[[], Certificates | None],
        info: NodeInfo,
        volumes: Sequence[Volume],
        counters: Callable[[], Mapping[str, int]],
        neighbours: Neighbours,
    ) -> None:
        self._config, self._info, self._volumes = config, info, volumes
        self._counters, self._neighbours, self._certificates = counters, neighbours, certificates
        self._lock = threading.Lock()
        self._examiner: threading.Thread | None = None
        self._findings: list[Finding] = []

    def run(self) -> list[Finding]:
        """All calls share one thread, so that a drive that hangs blocks only that thread."""
        with self._lock:
            if self._examiner is None or not self._examiner.is_alive():
                self._findings = []
                self._examiner = threading.Thread(
                    target=self._findings.extend, args=[self._examine()], daemon=True
                )
                self._examiner.start()
            examiner, findings = self._examiner, self._findings
        examiner.join(TIMEOUT_SECONDS)
        if examiner.is_alive():
            detail = f"a drive or the object store has not answered for {TIMEOUT_SECONDS} s"
            return [*findings, failed("volumes", detail, "see dmesg and the node's log")]
        return findings

    def _examine(self) -> Iterator[Finding]:
        config = self._config()
        yield from self._check_state(config)
        served = self._certificates()
        yield from check_host(config, served.chain if served else None)
        if config.flash:
            yield _check_flash_path()
        for volume in self._volumes:
            yield _probe(volume)
            if isinstance(volume.tier, Bucket) and volume.writable:
                yield _check_versioning(volume.tier)

    def _check_state(self, config: Config) -> Iterator[Finding]:
        counters, neighbours = self._counters(), self._neighbours
        if counters["data_plane_failing"]:
            yield failed("data plane", "requests do not get through", "restart the node")
        if counters["draining"]:
            yield warning("puts", "a drain has closed the node", "run `ctxmem drain --cancel`")
        yield check_index(config, counters)
        if loading := sum(counters.get(f"{kind}_volumes_loading", 0) for kind in KINDS):
            detail = f"{loading} are still loading, so some of their blocks miss"
            yield warning("volumes", detail, "wait, and see the node's log if that does not end")
        if self._info.rdma:
            yield ok("RDMA", f"the node uses {self._info.rdma}")
        if (membership := neighbours.membership) and membership.problem:
            remedy = "check that etcd runs, and the settings etcd and etcd_tls"
            yield failed("etcd", membership.problem, remedy)
        elif membership and membership.purges.behind:
            remedy = "check that the state directory can be written"
            yield failed("purges", "a purge that this node had missed is not recorded yet", remedy)
        elif membership and (absent := membership.view.absent):
            remedy = "start them, or run `ctxmem forget` for those that will not return"
            yield warning("etcd", f"{', '.join(absent)} may hold blocks, and have no lease", remedy)
        elif membership:
            yield ok("etcd", f"it lists {len(membership.view.members)} member(s)")
        if counters.get("peer_failing"):
            remedy = "start that node, and give both the same [peers] token"
            yield failed("demote_to", f"cannot reach {neighbours.backing}", remedy)


def _check_flash_path() -> Finding:
    if problem := _native.io_uring_problem():
        remedy = "install liburing2 and allow io_uring, or scattered reads will be slow"
        return warning("flash reads", f"plain reads are used, since {problem}", remedy)
    return ok("flash reads", f"by io_uring, with AES-GCM from {_native.aes_library()}")


def _probe(volume: Volume) -> Finding:
    check, tier, sent = f"{volume.kind} volume", volume.tier, os.urandom(PROBE_BYTES)
    # A volume that is not open may be another node's, or a mount point with no drive.
    if not volume.writable:
        return failed(check, f"{tier.name}: {volume.problem}", _REMEDIES[volume.kind])
    began = time.monotonic()
    try:
        tier.write(PROBE_FILE, [sent])
        received = tier.read(PROBE_FILE, 0, PROBE_BYTES, Scratch()).tobytes()
        tier.delete(PROBE_FILE)
    except OSError as error:
        return failed(check, f"{tier.name}: {error.strerror or error}", _REMEDIES[volume.kind])
    if received != sent:
        return failed(check, f"{tier.name} returned other bytes than it was given", "replace it")
    return ok(check, f"{tier.name} took and returned a block in {time.monotonic() - began:.3f} s")


def _check_versioning(bucket: Bucket) -> Finding:
    remedy = "turn off the bucket's versioning, and delete the versions that it has kept"
    try:
        versioned = bucket.keeps_deleted(PROBE_FILE)
    except OSError as error:
        return warning("versioning", f"{bucket.name}: cannot tell: {error.strerror}", remedy)
    if versioned:
        detail = f"{bucket.name} is versioned, so it keeps what a purge or reclaim deletes"
        return warning("versioning", detail, remedy)
    return ok("versioning", f"{bucket.name} keeps no old versions")
