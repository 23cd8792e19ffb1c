"""Tells the node why a session's turn has ended, without holding up the scheduler."""

import threading
from concurrent.futures import ThreadPoolExecutor

import ctxmem
from ctxmem.connectors.vllm.tracked import Tracked

# Further hints are dropped. Each can take a whole timeout while the node is frozen, and a late hint
# is useless.
_MAX_WAITING = 256


class Hints:
    def __init__(self, client: ctxmem.Client) -> None:
        self._client = client
        self._sender = ThreadPoolExecutor(1, "ctxmem-hints")
        self._room = threading.Semaphore(_MAX_WAITING)

    def send_if_due(self, tracked: Tracked) -> None:
        """Sends the hint once the request's last save has ended, since it acts on stored blocks."""
        if not tracked.request.is_finished() or tracked.saves_under_way:
            return
        if tracked.params.get("do_remote_decode"):  # the turn continues in a decode engine
            return
        hint, tracked.hint = tracked.hint, None
        if tracked.session and hint and self._room.acquire(blocking=False):
            sent = self._sender.submit(self._client.session(tracked.session).hint, hint)
            sent.add_done_callback(lambda _: self._room.release())

    def close(self) -> None:
        self._sender.shutdown(wait=False, cancel_futures=True)
