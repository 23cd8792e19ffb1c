"""Background threads."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def background(
    name: str, run: Callable[[], None], stopping: threading.Event
) -> Iterator[threading.Thread]:
    """Runs `run` on a thread during the `with` block. It must return once `stopping` is set."""
    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        stopping.set()
        thread.join()
