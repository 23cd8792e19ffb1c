"""A node's place among the others: its name, who they are, and how it reaches them."""

import hashlib
import os
import threading
from collections.abc import Callable, Sequence

from ctxmem import _native
from ctxmem.addresses import format_address, parse_address
from ctxmem.client.client import TRANSPORTS
from ctxmem.cluster.channels import Channels
from ctxmem.cluster.etcd import Etcd
from ctxmem.cluster.membership import Membership, View
from ctxmem.cluster.purge_log import PurgeLog
from ctxmem.credentials import Credentials, Tls, read_tokens
from ctxmem.errors import UsageError
from ctxmem.node import certificates
from ctxmem.node.config import Config
from ctxmem.node.values import Rdma, filters_of
from ctxmem.v1 import control_pb2 as pb

PEER_TIMEOUT_SECONDS = 5.0
_LOOPBACKS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Neighbours:
    """The other nodes of the cluster. A node that runs alone has none."""

    def __init__(self, config: Config, server: _native.Server, rdma: Rdma) -> None:
        self._server, self._etcd, self._rdma = server, Etcd(config.etcd), rdma
        self.channels = Channels()
        self._lock = threading.Lock()
        self._cluster_client: _native.Client | None = None
        self.configure(config)
        host, port = config.advertise or config.listen
        self._own = _LOOPBACKS.get(host, host), (config.advertise and port) or server.port
        self.backing = format_address(*config.demote_to) if config.demote_to else ""
        self.address = format_address(*self._own)
        self.clustered = bool(config.etcd or config.demote_to)
        self.membership: Membership | None = None
        self._publish(View((self.address,)))

    def configure(self, config: Config) -> None:
        """Takes new credentials."""
        tls = certificates.as_client(config.tls, "tls") if config.tls else None
        etcd_tls = certificates.as_client(config.etcd_tls, "etcd_tls") if config.etcd_tls else tls
        https = certificates.https_client(etcd_tls or Tls()) if config.etcd else None
        self._config, self.tls = config, tls
        self._etcd.tls = https
        self.reset_cluster_client()

    def cluster_client(self) -> _native.Client:
        """A client of the whole cluster, which is made when it is first needed."""
        with self._lock:
            if self._cluster_client is None:
                self._cluster_client = self.connect([self.address], follow=True)
            return self._cluster_client

    def reset_cluster_client(self) -> None:
        """For new credentials. The old client ends when the last call on it does."""
        with self._lock:
            self._cluster_client = None

    def close(self) -> None:
        self.channels.keep_only(())
        if self._cluster_client:
            self._cluster_client.close()

    def load_membership(
        self,
        apply: Callable[[pb.PurgeRequest | None], bool],
        is_empty: Callable[[], bool],
        dram_file: str | None,
    ) -> None:
        """`dram_file` names the file in which DRAM outlives the process, if there is one."""
        config = self._config
        if not config.etcd:
            return
        prefix = f"/ctxmem/{config.cluster}/"
        applied = config.state / "purges" if config.persistent else None
        if dram_file and not applied:
            # Nodes without cold tiers do not lock their state directory, so several may share one.
            digest = hashlib.sha256(os.fsencode(dram_file)).hexdigest()
            applied = config.state / f"purges-{digest[:16]}"
        purges = PurgeLog(self._etcd, prefix, config.state, applied, apply, is_empty)
        self.membership = Membership(
            self._etcd, prefix, self.address, config.lease, purges, self._publish
        )
        self.membership.look()

    def connect(self, addresses: Sequence[str], follow: bool) -> _native.Client:
        config = self._config
        if config.tenants and not (config.peers and config.peers.token_file):
            raise UsageError("the node needs [peers] with a token_file to reach other nodes")
        file = config.peers and config.peers.token_file
        credentials = Credentials(read_tokens(file)[-1] if file else "", self.tls)
        return _native.Client(
            [parse_address(address) for address in addresses],
            transport=TRANSPORTS[config.peer_transport],
            token=credentials.token,
            tls=credentials.native_tls(),
            timeout=PEER_TIMEOUT_SECONDS,
            rdma_devices=filters_of(self._rdma),
            fabric=config.fabric,
            follow=follow,
        )

    def _publish(self, view: View) -> None:
        members = sorted({*view.members, self.backing} - {""})
        self.others = [member for member in members if member != self.address]
        self.absent = [address for address in view.absent if address not in members]
        self.channels.keep_only({*members, *self.absent})
        if self.clustered:
            backing = parse_address(self.backing) if self.backing else ("", 0)
            addresses = [parse_address(one) for one in members]
            self._server.set_members(self._own, backing, addresses, len(self.absent))
