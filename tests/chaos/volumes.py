"""Keeps every volume full, so that each fault strikes while reclaim makes room."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.chaos.cluster import FLASH, OBJECT
from tests.support import contents, eventually, new_keys
from tests.support.conversations import open_cache

# Reclaim keeps four of a volume's largest segments free, and frees more in one step.
FULL = 0.8
BLOCK, BLOCKS = 56 << 10, 64


def fill(cluster, rng):
    """Returns whether any volume had room."""
    seeds = rng.integers(1 << 63, size=len(cluster.stores))
    with ThreadPoolExecutor() as pool:
        return any(list(pool.map(_fill, cluster.stores, map(np.random.default_rng, seeds))))


def _fill(node, rng):
    def read(*names):
        counters = node.cluster.counters(node)
        return [counters.get(name, 0) for name in names]

    (written_before,) = read("flash_written_bytes_total")

    def is_full():
        flash, objects, written = read(
            "flash_file_bytes", "object_file_bytes", "flash_written_bytes_total"
        )
        # A node that has run out of space takes what it held then as the volume's size, for ten
        # minutes. That size is unknown here, but writing the configured size must reach it.
        is_reduced = node.process.pid == node.pid_at_full_drive
        flash_is_full = flash >= FULL * FLASH or (is_reduced and written >= written_before + FLASH)
        return flash_is_full and objects >= FULL * OBJECT

    def put_more():
        _put_ballast(node, rng, BLOCKS * BLOCK)
        return is_full()

    if is_full():
        return False
    with _explained(f"the volumes of {node.name} do not fill"):
        return eventually(put_more)


def turn_over(node, rng):
    """Writes more than both volumes hold, so that reclaim must free their current segments."""
    _put_ballast(node, rng, (FLASH + OBJECT) * 3 // 2)


def _put_ballast(node, rng, size):
    with node.cluster.connect_to(node, "beta") as client:
        cache = open_cache(client, "ballast", BLOCK)
        for _ in range(0, size, BLOCKS * BLOCK):
            keys = new_keys(BLOCKS, rng)
            cache.put(keys, contents(keys, BLOCK))


def check_sizes(node):
    """Measures the files, since the node's own count would not show one that it has forgotten."""

    def on_drive():
        total = 0
        for path in (node.drive / "flash").glob("*.segment"):
            with contextlib.suppress(FileNotFoundError):
                total += path.stat().st_size
        return total

    def in_bucket():
        sizes = node.cluster.s3.sizes(node.object_url)
        return sum(size for name, size in sizes.items() if name.endswith(".segment"))

    # A listing takes time, so it may count a segment and also the one that has replaced it.
    with _explained(f"promise 7: the files of {node.name} exceed their volumes"):
        eventually(lambda: on_drive() <= FLASH and in_bucket() <= OBJECT)


@contextlib.contextmanager
def _explained(reason):
    try:
        yield
    except AssertionError as error:
        raise AssertionError(reason) from error
