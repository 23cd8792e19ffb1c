"""The counts which show that a run has reached each part of the product."""

from tests.chaos.faults import FAULTS

REQUIRED = (
    *(fault.name for fault in FAULTS),
    "blocks read",
    "flushed chains found",
    # Mapped arenas
    "bytes read from a mapped arena",
    "plain copies frozen through a purge",
    "plain copies frozen past their lease",
    "packed copies frozen past their lease",
    # DRAM files
    "unflushed chains found in DRAM",
    "damaged DRAM files read",
    # Packed namespaces
    "packed gets that moved fewer bytes",
    "packed gets that moved fewer bytes, of spans",
    # Pool nodes
    "blocks loaded by the pool node",
    "chains put again",
    # The directory
    "chains found by new clients, by their hint",
    "chains found by new clients, without a good hint",
    # Mixed releases
    "blocks read by released clients",
    "blocks read from the released node",
    "packed spans read from the released node",
    "chains found by new clients, beside a released node",
    "flushed chains found after a change of release",
    # Full volumes
    "blocks evicted from full volumes",
    "flushed chains found after a flood",
    "flushed chains found after reclaim",
    "flushed chains found after a rewrite",
)


class Coverage:
    def __init__(self, cluster):
        self._cluster = cluster
        self._seen = {}  # the last figure of each process, since a restart resets them

    def read_nodes(self):
        cluster = self._cluster
        for node in cluster.nodes:
            counters = cluster.counters(node)
            for name, figure, applies in (
                ("blocks loaded by the pool node", "get_cold_blocks_total", node is cluster.pool),
                # Only the current release has the second figure, so this trusts no setting of ours.
                (
                    "blocks read from the released node",
                    "get_hit_blocks_total",
                    "search_requests_total" not in counters,
                ),
                ("blocks evicted from full volumes", "cold_evicted_blocks_total", node.drive),
            ):
                if applies and figure in counters:
                    key = node.process.pid, name
                    cluster.counts[name] += counters[figure] - self._seen.get(key, 0)
                    self._seen[key] = counters[figure]

    def missing(self):
        return [name for name in REQUIRED if not self._cluster.counts[name]]
