"""A running node: starts its parts in order, and stops them in reverse."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from typing_extensions import Self

import ctxmem
from ctxmem import _native
from ctxmem.addresses import format_address
from ctxmem.node import machine, ports
from ctxmem.node.config import Config, ConfigError
from ctxmem.node.control import Control
from ctxmem.node.inventory import Inventory
from ctxmem.node.metrics import MetricsServer
from ctxmem.node.rpc import RpcServer
from ctxmem.sizes import format_size
from ctxmem.tiers.cold import ColdTiers, Settings
from ctxmem.tiers.disk import Disk
from ctxmem.tiers.tally import Tally
from ctxmem.v1.control_pb2 import NodeInfo

HOUSEKEEPING_SECONDS = 1
SPARE_DESCRIPTORS = 128

log = logging.getLogger(__name__)


class Node:
    """Serves inside a `with` block. Entering raises ctxmem.Error if a part cannot start."""

    def __init__(self, config: Config, disk: Disk | None = None) -> None:
        self._config = config
        self._disk = disk or Disk()
        self._tally = Tally()
        self._info = NodeInfo(
            version=ctxmem.__version__,
            host=config.listen.host,
            oldest_protocol=_native.OLDEST_VERSION,
            newest_protocol=_native.NEWEST_VERSION,
        )

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            host = ports.resolve(self._config.listen.host)
            self._store = self._open_store()
            self._server = self._bind(host)
            self._port = _native.TierPort(self._store)
            self._cold = self._open_cold_tiers(stack)
            stack.enter_context(self._housekeeping())
            stack.callback(self._server.stop)
            self._enable_rdma()
            self._start_control_plane(host, stack)
            self._allow_connections()
            self._server.start(self._info.control_port, self._info.metrics_port)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    @property
    def address(self) -> str:
        return format_address(self._info.host, self._info.port)

    def counters(self) -> dict[str, int]:
        counters = self._store.counters() | self._server.counters()
        counters |= self._port.counters() | self._tally.counts()
        if self._cold:
            self._cold.reload_keys()  # or old_key_segments would read 0 just after a rotation
            counters |= self._cold.counters()
        return counters

    def _dwpd(self) -> float:
        return self._cold.dwpd() if self._cold else 0.0

    def _open_cold_tiers(self, stack: ExitStack) -> ColdTiers | None:
        config = self._config
        if not (config.flash or config.object):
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
            ColdTiers(self._store, self._port, settings, self._tally, self._disk)
        )

    def _allow_connections(self) -> None:
        limit, wanted = machine.raise_descriptor_limit(), self._config.max_connections
        if limit < wanted + SPARE_DESCRIPTORS:
            log.warning(
                "the limit of %d open files is too low for max_connections = %d; "
                "raise it with ulimit -n or LimitNOFILE",
                limit,
                wanted,
            )

    def _open_store(self) -> _native.Store:
        config = self._config
        size = format_size(config.dram)
        try:
            return _native.Store(
                config.dram,
                config.max_blocks,
                config.prefetch,
                config.policy,
                config.ttl or 0,
                config.pin_quota_bytes,
            )
        except (_native.Failure, MemoryError) as error:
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
        rdma = self._config.rdma
        if rdma == "off":
            return
        try:
            self._info.rdma = self._server.enable_rdma([] if rdma == "auto" else list(rdma))
        except _native.Failure as error:
            if rdma != "auto":
                raise ConfigError(f"rdma: {error}") from error
            log.info("RDMA is off: %s", error)
        else:
            log.info("RDMA is on: %s", self._info.rdma)

    def _start_control_plane(self, host: str, stack: ExitStack) -> None:
        config, info = self._config, self._info
        rpc, metrics = (
            RpcServer(),
            MetricsServer(lambda: {**self.counters(), "flash_dwpd": self._dwpd()}),
        )
        stack.callback(rpc.stop)
        stack.callback(metrics.stop)
        if self._cold:
            stack.callback(self._cold.purger.stop_waiting)
        control_port, metrics_port = ports.usual_ports(config)
        info.control_port = ports.bind(
            rpc.bind, host, "control_port", config.control_port, control_port
        )
        info.metrics_port = ports.bind(
            metrics.serve, host, "metrics_port", config.metrics_port, metrics_port
        )
        inventory = Inventory(self._store, self._port, self._cold, self._tally)
        rpc.start(Control(self._store, inventory, info, self.counters, self._dwpd))
        log.info(
            "ctxmem %s with %s of DRAM; gRPC on port %d, metrics on port %d",
            info.version,
            format_size(config.dram),
            info.control_port,
            info.metrics_port,
        )

    @contextmanager
    def _housekeeping(self) -> Iterator[None]:
        stopping = threading.Event()

        def run() -> None:
            while not stopping.wait(HOUSEKEEPING_SECONDS):
                self._store.sweep()
                if self._cold:
                    self._cold.reload_keys()
                self._forward_log()
            self._forward_log()

        thread = threading.Thread(target=run, name="housekeeping", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopping.set()
            thread.join()

    def _forward_log(self) -> None:
        for level, line in self._server.take_log():
            log.log(level, "%s", line.decode(errors="replace"))
