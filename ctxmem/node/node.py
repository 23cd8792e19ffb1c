"""A running node: starts its parts in order, and stops them in reverse."""

import functools
import itertools
import logging
import threading
from contextlib import AbstractContextManager, ExitStack

from typing_extensions import Self

import ctxmem
from ctxmem import _native, audit
from ctxmem.addresses import format_address
from ctxmem.cluster.drain import Drain
from ctxmem.cluster.repair import Repair
from ctxmem.errors import Error
from ctxmem.files import stamp_of
from ctxmem.node import dram_file, index_limit, ipsec, machine, ports
from ctxmem.node.access import Access
from ctxmem.node.certificates import Certificates, as_client, files_of
from ctxmem.node.config import Config, ConfigError
from ctxmem.node.control import Control, describe_purge, selector_of
from ctxmem.node.diagnosis import Diagnosis
from ctxmem.node.dispatch import Dispatcher
from ctxmem.node.health import Health
from ctxmem.node.inventory import Inventory
from ctxmem.node.neighbours import Neighbours
from ctxmem.node.recovery import Recovery
from ctxmem.node.rpc import RpcServer
from ctxmem.node.status import Stats
from ctxmem.node.values import filters_of
from ctxmem.node.web import WebServer
from ctxmem.sizes import format_size
from ctxmem.threads import background
from ctxmem.tiers.cold import MAX_READERS, ColdTiers, Settings
from ctxmem.tiers.counters import Counters
from ctxmem.tiers.disk import Disk
from ctxmem.tiers.peer import PeerTier
from ctxmem.v1.control_pb2 import NodeInfo, PurgeRequest

HOUSEKEEPING_SECONDS = 1
ROUNDS_PER_INDEX_CHECK = 5
SPARE_DESCRIPTORS = 192  # for files, and for the 64 sockets beyond max_connections
COLD_DESCRIPTORS = _native.MAX_OPEN_SEGMENTS + MAX_READERS  # a reader has a ring
ERASE_SECONDS = 60
STOP_SLACK_SECONDS = 30
_RELOADED = {"tenants", "dram_readers", "admin", "monitor", "peers", "tls", "etcd_tls"}

log = logging.getLogger(__name__)


class Node:
    """Serves inside a `with` block. Entering raises ctxmem.Error if a part cannot start."""

    def __init__(self, config: Config, disk: Disk | None = None) -> None:
        self._config = config
        self._disk = disk or Disk()
        self._limits = index_limit.limits_of(config, machine.memory_limit())
        self._tier_counters = Counters()
        self._moving = threading.Lock()  # held while blocks go to another node
        self._started = threading.Event()
        self._certificates: Certificates | None = None
        self._certificate_stamps = list(map(stamp_of, files_of(config)))
        self._reloading = threading.Lock()
        self._info = NodeInfo(
            version=ctxmem.__version__,
            host=config.listen.host,
            oldest_protocol=_native.OLDEST_VERSION,
            newest_protocol=_native.NEWEST_VERSION,
            tls=config.tls is not None,
        )

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            host = ports.resolve(self._config.listen.host)
            certificates = _certificates_of(self._config)
            self._rdma = ipsec.allowed_rdma(self._config)
            self._store, self._dram_file = self._open_store()
            self._server = self._bind(host)
            self._access = Access(self._store, self._server, self._config)
            self._use_certificates(certificates)
            self._neighbours = Neighbours(self._config, self._server, self._rdma)
            self._port = self._store.tier_port()
            self._cold = self._open_cold_tiers(stack)
            self._peer = self._open_peer_tier(stack)
            recovery = self._recover()
            self._inventory = Inventory(
                self._store,
                self._port,
                self._cold,
                recovery,
                self._tier_counters,
                self._neighbours.backing,
                self._moving,
            )
            self._neighbours.load_membership(
                self._apply_missed_purge, self._inventory.is_empty, self._dram_file
            )
            self._drain = self._prepare_drain()
            self._repair = self._prepare_repair()
            self._health = Health(self._server, lambda: self._drain.closed)
            threads = [stack.enter_context(self._housekeeping())]
            if recovery:
                threads.append(stack.enter_context(recovery.running(self._may_write_behind)))
            threads += [t for tier in (self._cold, self._peer) if tier for t in tier.threads]
            stack.callback(self._server.stop)
            self._enable_rdma()
            rpc = self._start_control_plane(host, stack)
            self._allow_connections()
            self._server.start(self._info.control_port, self._info.metrics_port)
            self._started.set()
            self._join(stack)
            stack.callback(self._neighbours.close)
            if self._neighbours.membership:
                threads.append(stack.enter_context(self._repair.running()))
            stack.enter_context(self._health.watching(threads, rpc.set_healthy))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    @property
    def address(self) -> str:
        return format_address(self._info.host, self._info.port)

    @property
    def stop_seconds(self) -> float:
        """The longest that stopping should take."""
        return self._config.drain_timeout + STOP_SLACK_SECONDS

    def reload(self, config: Config) -> None:
        """Takes new tenants, tokens and certificates. On ctxmem.Error, the old ones stay."""
        with self._reloading:
            self._reload(config)

    def _reload(self, config: Config) -> None:
        old = self._config
        if _tls_mode(config) != _tls_mode(old):
            raise ConfigError("switching TLS, tls.mutual or tls.rdma takes a restart")
        if changed := [n for n, value in config if n not in _RELOADED and value != getattr(old, n)]:
            log.warning("these settings change only with a restart: %s", ", ".join(changed))
        config = old.model_copy(update={name: getattr(config, name) for name in _RELOADED})
        stamps, certificates = list(map(stamp_of, files_of(config))), _certificates_of(config)
        self._access.configure(config)  # No later step can refuse the new settings.
        self._config, self._certificate_stamps = config, stamps
        self._switch_certificates(certificates)

    def _follow_certificates(self) -> None:
        """A certificate whose key has not arrived yet is tried again when that file changes."""
        with self._reloading:
            stamps = list(map(stamp_of, files_of(self._config)))
            if stamps == self._certificate_stamps:
                return
            self._certificate_stamps = stamps
            try:
                self._switch_certificates(_certificates_of(self._config))
            except (Error, OSError) as error:
                log.warning("keeping the old certificates: %s", error)
            else:
                log.info("read the certificates again")

    def _switch_certificates(self, certificates: Certificates | None) -> None:
        old = self._certificates
        self._use_certificates(certificates)
        self._neighbours.configure(self._config)
        if self._peer:
            self._peer.reconnect()
        if certificates and old and certificates.chain != old.chain:
            serial = f"serial {certificates.chain[0].serial_number:x}"
            audit.record("change certificate", "the certificate's file", serial, 1)

    def counters(self) -> dict[str, int]:
        counters = self._block_counters() | self._server.counters() | self._tier_counters.counts()
        shortage = index_limit.shortage_of(self._config, counters)
        counters["index_limits_capacity"] = int(shortage is not None)
        counters["draining"] = int(self._drain.closed)
        counters["data_plane_failing"] = int(self._health.fault is not None)
        if self._certificates:
            counters["certificate_expiry_timestamp_seconds"] = self._certificates.expiry
        if self._cold:
            # With the old keys, old_key_segments would read 0 just after a rotation.
            self._cold.reload_keys()
            counters |= self._cold.counters()
        if self._peer:
            counters["peer_failing"] = int(not self._peer.online)
        if membership := self._neighbours.membership:
            counters["cluster_members"], counters["cluster_absent"] = map(len, membership.view)
            counters["repaired_bytes_total"] = self._repair.copied_bytes
            counters["etcd_failing"] = int(membership.problem is not None)
        return counters

    def _block_counters(self) -> dict[str, int]:
        limit = {"index_max_entries": self._limits.entries}
        return self._store.counters() | self._port.counters() | limit

    def _dwpd(self) -> float:
        return self._cold.dwpd() if self._cold else 0.0

    def _open_cold_tiers(self, stack: ExitStack) -> ColdTiers | None:
        config = self._config
        if not config.persistent:
            return None
        settings = Settings(
            state=config.state,
            key_file=config.key_path,
            flash=config.flash,
            object=config.object_directory or config.object,
            object_size=config.object_size,
            dwpd=config.dwpd,
            compression=config.compression,
            encryption=config.encryption,
            drain_timeout=config.drain_timeout,
        )
        return stack.enter_context(
            ColdTiers(self._store, self._port, settings, self._tier_counters, self._disk)
        )

    def _open_peer_tier(self, stack: ExitStack) -> PeerTier | None:
        if not (backing := self._neighbours.backing):
            return None
        connect = functools.partial(self._neighbours.connect, [backing], follow=False)
        return stack.enter_context(
            PeerTier(self._store, self._port, connect, self._moving, self._config.drain_timeout)
        )

    def _recover(self) -> Recovery | None:
        if not self._dram_file:
            return None
        recovery = Recovery(self._store, self._tier_counters)
        recovery.restore(self._cold.segments.tombstones if self._cold else None)
        return recovery

    def _may_write_behind(self) -> bool:
        """Whether the blocks that the DRAM file has kept may be written behind.

        A drive that is still loading may have their copies. A pool node waits for etcd, or it could
        write back blocks whose purge it has missed.
        """
        if self._inventory.is_loading():
            return False
        membership = self._neighbours.membership
        return not (self._peer and membership and membership.problem)

    def _use_certificates(self, certificates: Certificates | None) -> None:
        self._certificates = certificates
        if certificates:
            self._server.set_tls(certificates.native)
        elif self._config.tenants and self._config.exposed:
            log.warning("tokens and blocks cross the network in plain text; add [tls]")

    def _apply_missed_purge(self, request: PurgeRequest | None) -> bool:
        """Returns whether the purge is durable. The tiers erase the blocks afterwards."""
        if request is None:
            held = self._store.counters()["blocks"]
            durable = self._inventory.purge_all(0, self._config.tenants)
            audit.record("purge", "etcd", "everything", held, "ok" if durable else "not durable")
            return durable
        blocks, outcome = self._inventory.purge(selector_of(request.selector, request.tenant), 0)
        result = "ok" if outcome.durable else "not durable"
        audit.record("purge", f"etcd, purge {request.id}", describe_purge(request), blocks, result)
        return outcome.durable

    def _join(self, stack: ExitStack) -> None:
        if membership := self._neighbours.membership:
            membership.join()
            persistent = self._config.persistent or self._dram_file
            stack.callback(lambda: membership.leave(not persistent or self._inventory.is_empty()))

    def _allow_connections(self) -> None:
        limit, wanted = machine.raise_descriptor_limit(), self._config.max_connections
        spare = SPARE_DESCRIPTORS + (COLD_DESCRIPTORS if self._cold else 0)
        if limit < wanted + spare:
            log.warning(
                "the limit of %d open files is too low for max_connections = %d; "
                "raise it with ulimit -n or LimitNOFILE",
                limit,
                wanted,
            )

    def _open_store(self) -> tuple[_native.Store, str | None]:
        config = self._config
        size = format_size(config.dram)
        new_store = functools.partial(
            _native.Store,
            config.dram,
            self._limits.entries,
            config.prefetch,
            config.policy,
            config.ttl or 0,
            config.pin_quota_bytes,
            self._limits.name_bytes,
        )
        try:
            return dram_file.open_store(config, lambda descriptor: new_store(dram_fd=descriptor))
        except (_native.Failure, MemoryError, OSError) as error:
            raise ConfigError(f"dram: cannot allocate {size}: {error}") from error

    def _bind(self, host: str) -> _native.Server:
        config = self._config
        try:
            server = _native.Server(
                self._store, host, config.listen.port, config.max_connections, config.stall_timeout
            )
        except _native.Failure as error:
            cause = str(error).removeprefix("bind: ")
            address = format_address(*config.listen)
            raise ConfigError(f"cannot listen on {address}: {cause}") from error
        self._info.port = server.port
        return server

    def _enable_rdma(self) -> None:
        if self._rdma == "off":
            return
        try:
            self._server.enable_rdma(filters_of(self._rdma), self._config.fabric)
        except _native.Failure as error:
            if self._config.rdma != "auto":
                raise ConfigError(f"rdma: {error}") from error
            log.info("RDMA is off: %s", error)
        else:
            self._info.rdma = self._server.rdma_ports()
            log.info("RDMA is on: %s", self._info.rdma or "no port is active yet")

    def _prepare_drain(self) -> Drain:
        return Drain(
            self._store,
            functools.partial(self._neighbours.connect, follow=True),
            lambda: self._inventory.purge_all(ERASE_SECONDS, self._config.tenants),
            self._config.persistent,
            self._moving,
        )

    def _prepare_repair(self) -> Repair:
        neighbours = self._neighbours
        return Repair(
            self._store,
            self._server.replicated_spaces,
            lambda: neighbours.others,
            lambda: neighbours.connect([neighbours.address], follow=True),
            self._moving,
            self._config.repair_rate,
            self._config.lease,
        )

    def _start_control_plane(self, host: str, stack: ExitStack) -> RpcServer:
        config, info = self._config, self._info
        neighbours, drain = self._neighbours, self._drain
        info.name = neighbours.address if neighbours.clustered else ""
        stats = Stats(self._store, self._server, self.counters, self._dwpd, bool(config.tenants))
        volumes = self._cold.volumes if self._cold else []
        diagnosis = Diagnosis(
            lambda: self._config,
            lambda: self._certificates,
            info,
            volumes,
            self.counters,
            neighbours,
        )
        rpc = RpcServer(lambda: self._certificates)
        web = WebServer(stats, self._access, self._health, lambda: self._certificates)
        stack.callback(drain.cancel)
        stack.callback(rpc.stop)
        stack.callback(web.stop)
        if self._cold:
            stack.callback(self._cold.purger.stop_waiting)
        control_port, metrics_port = ports.usual_ports(config)
        info.control_port = ports.bind(
            rpc.bind, host, "control_port", config.control_port, control_port
        )
        info.metrics_port = ports.bind(
            web.serve, host, "metrics_port", config.metrics_port, metrics_port
        )
        control = Control(
            self._store,
            self._inventory,
            stats,
            self._access,
            neighbours,
            drain,
            self._repair,
            diagnosis,
            info,
        )
        rpc.start(Dispatcher(control, neighbours, self._access), self._access)
        log.info(
            "ctxmem %s with %s of DRAM; gRPC on port %d, metrics on port %d",
            info.version,
            format_size(config.dram),
            info.control_port,
            info.metrics_port,
        )
        log.info("%s", index_limit.describe(config, self._limits.entries))
        return rpc

    def _housekeeping(self) -> AbstractContextManager[threading.Thread]:
        stopping, rounds, started = threading.Event(), itertools.count(), self._started
        shortages = index_limit.ShortageLog(self._config)

        def run() -> None:
            while not stopping.wait(HOUSEKEEPING_SECONDS):
                if next(rounds) % ROUNDS_PER_INDEX_CHECK == 0:
                    shortages.note(self._block_counters())
                self._store.sweep()
                if self._access.reread_tokens():
                    self._neighbours.reset_cluster_client()
                self._server.close_unauthorized()
                if started.is_set():
                    self._info.rdma = self._server.rdma_ports()
                    self._follow_certificates()
                if self._cold:
                    self._cold.reload_keys()
                self._forward_log()
            self._forward_log()

        return background("housekeeping", run, stopping)

    def _forward_log(self) -> None:
        for level, line in self._server.take_log():
            text = line.decode(errors="replace")
            log.log(level, "%s", text, extra={"kind": text.partition(" ")[0]})


def _certificates_of(config: Config) -> Certificates | None:
    if config.etcd_tls:
        as_client(config.etcd_tls, "etcd_tls")
    return Certificates(config.tls) if config.tls else None


def _tls_mode(config: Config) -> object:
    return config.tls and (config.tls.mutual, config.tls.rdma)
