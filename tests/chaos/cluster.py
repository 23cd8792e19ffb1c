"""Three small nodes with every tier and a pool node, on hosts of their own, with etcd and S3."""

import collections
import contextlib
import re
from pprint import pformat

import ctxmem
from ctxmem.client.client import open_client
from ctxmem.cluster.remote import Remote
from ctxmem.credentials import Credentials
from ctxmem.v1 import control_pb2 as pb
from tests.chaos import heap
from tests.hosts.etcd import PORT, EtcdProcess
from tests.hosts.network import HUB, Network, run
from tests.release.builds import RELEASED
from tests.support import WAIT_SECONDS, NodeProcess, s3
from tests.support.conversations import joined
from tests.support.memory import tmpfs_directory
from tests.support.trial import Trial

DRAM, FLASH, OBJECT = 8 << 20, 16 << 20, 32 << 20
SETTINGS = f"lease = 2\nstall_timeout = 2\ndrain_timeout = 2\nobject_size = {OBJECT}\n"


class Node(NodeProcess):
    """While `released` is set, a start runs the released build."""

    def __init__(self, cluster, folder, host, flags, config):
        super().__init__(folder, flags, config, f"{host.ip}:7420")
        self.cluster, self.name, self.host = cluster, folder.name, host
        self.drive = self.object_url = self.dram_file = self.heap = None
        self.pid_at_full_drive = None
        self.released = False

    def start(self):
        environment = (f"{name}={value}" for name, value in self.cluster.bucket.environment.items())
        probe = heap.probed(self.heap, self.cluster.leak) if self.heap else []
        self._wrapper = [*self.host.wrapper, "env", *environment, *probe]
        self._python = RELEASED.python if self.released else None
        return super().start()


class Cluster:
    """It needs a network and a mount namespace of its own.

    Four nodes are the fewest whose clients use the directory.
    """

    def __init__(self, directory, tls, leak=0):
        self.directory, self.tls, self.leak = directory, tls, leak
        self.counts = collections.Counter()  # of all that the run has done and checked

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._memory = stack.enter_context(tmpfs_directory())
            network = stack.enter_context(contextlib.closing(Network()))
            *hosts, etcd_host = (network.add_host() for _ in range(5))
            self.trial = Trial(
                self.directory / "trial",
                *("--tenants", "alpha,beta,witness", "--etcd", f"{etcd_host.ip}:{PORT}"),
                *("--nodes", ",".join(f"{host.ip}:7420" for host in hosts)),
            )
            settings = self.trial.directory / "etcd/etcd.yaml"
            self.etcd = EtcdProcess(self._folder("etcd"), etcd_host, settings).start()
            stack.callback(self.etcd.kill)
            self.s3 = stack.enter_context(s3.S3Server(self._folder("s3")))
            self.bucket = stack.enter_context(s3.Proxy(self.s3, HUB))
            self.stores = [self._add_store(n, host, stack) for n, host in enumerate(hosts[:-1], 1)]
            _, self.changing, self.backing = self.stores
            self.pool = self._add_node(
                len(hosts), hosts[-1], stack, "--demote-to", self.backing.address
            )
            self.nodes = [*self.stores, self.pool]
            self._stack = stack.pop_all()
        return self

    def __exit__(self, failure, *_):
        with self._stack:
            for node in self.nodes if failure else ():
                (self.directory / node.name / "counters").write_text(pformat(self.counters(node)))

    def _folder(self, name):
        (self.directory / name).mkdir()
        return self.directory / name

    def _add_store(self, number, host, stack):
        drive = self._folder(f"drive{number}")
        run("mount", "-t", "tmpfs", "-o", f"size={2 * FLASH}", "drive", drive)
        stack.callback(run, "umount", drive)
        url = f"{self.bucket.url}-{number}"
        flags = ("--flash", f"{drive}/flash:{FLASH}", "--object", url)
        node = self._add_node(number, host, stack, *flags)
        node.drive, node.object_url = drive, url
        return node

    def _add_node(self, number, host, stack, *flags):
        folder = self._folder(f"node{number}")
        config = self.trial.config(number).replace(
            "[tenants.alpha]", '[tenants.alpha]\nquota="12M"'
        )
        if not self.tls:
            config = re.sub(r"\[tls\]\n(.+\n)+", "", config)
        flags += ("--dram", str(DRAM))
        # The store that changes its release has no DRAM file, which the released build lacks. So a
        # start with empty DRAM is tried too.
        released = number == 2
        dram_file = None if released else self._memory / f"dram{number}"
        flags += ("--dram-file", dram_file) if dram_file else ()
        node = Node(self, folder, host, flags, SETTINGS + config)
        node.dram_file, node.released = dram_file, released
        node.heap = folder / "heap" if number == 1 else None  # The probe slows each start.
        stack.callback(node.kill)
        return node.start()

    def credentials(self, holder):
        given = self.trial.credentials(holder)
        return Credentials(given.token, given.tls if self.tls else None)

    def connect_options(self, tenant):
        """The credentials, in a form that can be passed to another process."""
        given = self.credentials(f"tenants/{tenant}")
        return {"token": given.token, "tls": given.tls and str(given.tls.ca)}

    def connect_to(self, node, tenant):
        """A client of that node alone."""
        return self.connect_to_all([node], tenant)

    def connect_to_all(self, nodes, tenant):
        credentials = self.credentials(f"tenants/{tenant}")
        return open_client(joined(nodes), "tcp", credentials, WAIT_SECONDS, follow=False)

    def call(self, node, method, request, reply, alone=False):
        return Remote(node.address, self.credentials("admin")).call(
            method, request, reply, WAIT_SECONDS, ["*"] * alone
        )

    def counters(self, node):
        """Empty while it does not answer."""
        with contextlib.suppress(ctxmem.ConnectError):
            return dict(self.call(node, "GetStatus", pb.GetStatusRequest(), pb.NodeStatus).counters)
        return {}

    def is_well(self):
        def is_well(counters):
            failing = any(value for name, value in counters.items() if name.endswith("_failing"))
            return counters.get("cluster_members") == len(self.nodes) and not failing

        return all(is_well(self.counters(node)) for node in self.nodes)
