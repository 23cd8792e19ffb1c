"""What became of a connector's blocks, as one Prometheus counter in the engine's own metrics."""

import functools
import threading
import time
import weakref
from collections import Counter
from typing import TYPE_CHECKING, Literal

import ctxmem
from ctxmem import Status

if TYPE_CHECKING:
    import prometheus_client

NAME = "ctxmem_connector_blocks_total"
DESCRIPTION = "Blocks that the connector looked up, loaded and saved, by transport and outcome."
LABELS = ("call", "transport", "outcome")
EXPORT_SECONDS = 1

_CALLS = ("lookup", "load", "save")
_OUTCOMES = {
    Status.OK: "ok",
    Status.MISSING: "missing",
    Status.FULL: "refused",
    Status.TOO_LARGE: "refused",
    Status.BUSY: "late",
    Status.DEADLINE: "late",
    Status.UNREADABLE: "unreadable",
    Status.UNAVAILABLE: "node_down",
    Status.CANCELLED: "cancelled",
}


class Meter:
    """Used by one thread at a time. It does not keep the client alive."""

    def __init__(self, client: ctxmem.Client) -> None:
        self._client = weakref.proxy(client)
        self._taken: tuple[list[int], ...] = ([0] * len(Status),) * len(_CALLS)
        self._dropped: Counter[str] = Counter()

    def drop(self, call: Literal["load", "save"], blocks: int) -> None:
        """Counts blocks that were dropped before they reached the client."""
        self._dropped[call] += blocks

    def take(self) -> Counter[tuple[str, str, str]]:
        """Returns the counts since the previous call, keyed by the values of LABELS."""
        totals, growth = self._client._connection.native.outcomes(), Counter[tuple[str, str, str]]()
        if totals == self._taken and not self._dropped:
            return growth
        transport = self._client.transport or "none"
        for call, now, before in zip(_CALLS, totals, self._taken, strict=True):
            growth[call, transport, "dropped"] = self._dropped.pop(call, 0)
            for status, outcome in _OUTCOMES.items():
                growth[call, transport, outcome] += now[status] - before[status]
        self._taken = totals
        return +growth


def export(client: ctxmem.Client) -> ctxmem.Client:
    """Feeds prometheus_client's default registry until the client is closed.

    It uses a thread rather than a custom collector, since engines gather their processes' metrics
    from files, which a collector does not write.
    """
    meter, counter = Meter(client), _counter()

    def run() -> None:
        while True:
            time.sleep(EXPORT_SECONDS)
            try:
                growth = meter.take()
            except (ctxmem.UsageError, ReferenceError):
                return
            for labels, blocks in growth.items():
                counter.labels(*labels).inc(blocks)

    threading.Thread(target=run, name="ctxmem-metrics", daemon=True).start()
    return client


@functools.cache
def _counter() -> "prometheus_client.Counter":
    # Imported late: the first import decides whether counters go to files, so the engine must have
    # configured that by then.
    import prometheus_client

    return prometheus_client.Counter(NAME, DESCRIPTION, LABELS)
