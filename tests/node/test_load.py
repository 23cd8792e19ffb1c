"""Many clients at once, and a conversation of a million tokens."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import ctxmem
from ctxmem.node.machine import raise_descriptor_limit
from tests.support import WAIT_SECONDS, new_keys
from tests.support.conversations import is_whole, open_cache, put

CLIENTS, CONVERSATIONS, TURNS = 256, 200, 3


def test_256_clients_hold_200_conversations_beside_one_of_a_million_tokens(
    start_node, tmp_path, transport
):
    raise_descriptor_limit()
    node = start_node("--dram", "16MiB", "--flash", f"{tmp_path}/flash:256MiB")
    root, together = new_keys(8), threading.Barrier(CLIENTS + 1, timeout=WAIT_SECONDS)

    def connect():
        return clients.enter_context(ctxmem.connect(node.address, transport, timeout=WAIT_SECONDS))

    def talk(number):
        """Some conversations have two clients, which race to put the same blocks."""
        cache, chain = open_cache(connect(), block_bytes=2048), root
        rng = np.random.default_rng(number % CONVERSATIONS)
        together.wait()
        for _ in range(TURNS):
            chain = np.concatenate([chain, new_keys(16, rng)])
            held = cache.lookup(chain)
            put(cache, chain[held:], parent=chain[held - 1] if held else None)
            assert is_whole(cache, chain)

    with contextlib.ExitStack() as clients, ThreadPoolExecutor(CLIENTS) as pool:
        talks = pool.map(talk, range(CLIENTS))
        cache = connect().namespace("long", "uint8", block_tokens=16, block_bytes=512)
        keys = cache.keys(np.arange(1_000_000))
        together.wait()
        put(cache, keys)
        list(talks)
        assert is_whole(cache, keys)
        assert node.at_rest()["blocks"] == len(keys) + len(root) + CONVERSATIONS * TURNS * 16
