import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.client.common import MIB, assert_hits, new_cache, store
from tests.support.waiting import eventually


@contextlib.contextmanager
def traffic(client, block_bytes=MIB):
    """Gets and puts that must all succeed. Yields a function that waits for a few more of them."""
    cache, stopping, rounds = new_cache(client, block_bytes), threading.Event(), [0]

    def work():
        buffer = client.alloc(4 * block_bytes)
        while not stopping.is_set():
            assert_hits(cache, store(cache, 4), buffer)
            rounds[0] += 1

    def go_on():
        enough = rounds[0] + 3
        eventually(lambda: rounds[0] >= enough or worker.done())
        if worker.done():
            worker.result()

    with ThreadPoolExecutor(1) as thread:
        worker = thread.submit(work)
        try:
            go_on()
            yield go_on
            go_on()
        finally:
            stopping.set()
        worker.result()
