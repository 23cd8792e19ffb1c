"""A node with cold tiers in the test's own process, and a client of it."""

import contextlib
import os

import numpy as np

import ctxmem
from ctxmem.cli.remote import call
from ctxmem.node.config import load_config
from ctxmem.node.node import Node
from ctxmem.v1 import control_pb2 as pb
from tests.support import WAIT_SECONDS, assert_blocks, contents, eventually, new_keys

BLOCK = 16384
MIB = 1 << 20


def namespace(client, block_bytes=BLOCK, dtype="uint8", model="test/model@1"):
    return client.namespace(model=model, dtype=dtype, block_tokens=16, block_bytes=block_bytes)


def put(cache, keys, **options):
    """Stores the keys' contents, and returns the keys. A number stands for that many new ones."""
    keys = new_keys(keys) if isinstance(keys, int) else keys
    assert cache.put(keys, contents(keys, cache.block_bytes).ravel(), **options).ok.all()
    return keys


def get(cache, keys, **options):
    """Which blocks came back. It fails if one has the wrong bytes."""
    buffer = np.empty(len(keys) * cache.block_bytes, np.uint8)
    ok = cache.get(keys, buffer, **options).ok
    assert_blocks(keys, buffer, cache.block_bytes, where=ok)
    return ok


def segments(directory):
    """Oldest first."""
    return sorted(directory.glob("*.segment"))


class Rig:
    def __init__(self, directory):
        self.flash, self.object, self.state = (directory / n for n in ("flash", "object", "state"))
        self.with_object = {"object": f"file://{self.object}", "object_size": "256MiB"}
        self._settings = {"listen": "127.0.0.1:0", "state": str(self.state), "rdma": "off"}
        self._settings |= {"dram": "4MiB", "flash": [f"{self.flash}:16MiB"]}
        self._running = contextlib.ExitStack()

    def start(self, disk=None, **settings):
        """Stops the node first if it runs, so DRAM is empty. Settings last over later starts."""
        self.stop()
        self._settings |= settings
        self.node = self._running.enter_context(Node(load_config(**self._settings), disk))
        self.client = self._running.enter_context(
            ctxmem.connect(self.node.address, timeout=WAIT_SECONDS)
        )
        self.cache = namespace(self.client)
        return self

    def stop(self):
        self._running.close()

    def __getitem__(self, counter):
        return self.node.counters()[counter]

    def store(self, keys, **options):
        """A put and a true flush."""
        keys = put(self.cache, keys, **options)
        assert self.client.flush()
        return keys

    def get(self, keys, **options):
        return get(self.cache, keys, **options)

    def purge(self, **selector):
        request = pb.PurgeRequest(selector=pb.Selector(**selector))
        return call(self.node.address, "Purge", request, pb.PurgeResponse, timeout=WAIT_SECONDS)

    def at_rest(self):
        """Waits until nothing is held or under way, and returns the counters of that moment."""
        busy = "pins", "dirty_bytes", "loading_bytes", "dram_reserved_bytes", "unerased_segments"

        def resting():
            counters = self.node.counters()
            return not any(counters[name] for name in busy) and counters

        return eventually(resting)

    def healthy(self):
        """Waits until every volume can be written, and the node is at rest."""
        eventually(lambda: not self["flash_volumes_failing"] + self["object_volumes_failing"])
        return self.at_rest()


def flip_bit(path, offset):
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1]), offset)
