"""Counts for the "KV Transfer metrics" line of vLLM's log, and for its /metrics."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from ctxmem.connectors import meter


@dataclass
class Stats(KVConnectorStats):
    """A key with slashes holds the labels of a sample for /metrics. Other keys are for the log."""

    data: dict[str, int]

    @classmethod
    def take(cls, blocks: meter.Meter, counts: Counter[str]) -> "Stats | None":
        data = {"/".join(labels): count for labels, count in blocks.take().items()} | counts
        counts.clear()
        return cls(data) if data else None

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "Stats") -> "Stats":
        return Stats(dict(Counter(self.data) + Counter(other.data)))

    def reduce(self) -> dict[str, int]:
        return {name: count for name, count in self.data.items() if "/" not in name}

    def is_empty(self) -> bool:
        return not self.data


class Exporter(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._blocks = self._counter_cls(
            name=meter.NAME,
            documentation=meter.DESCRIPTION,
            labelnames=[*self._labelnames, *meter.LABELS],
        )

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for name, count in transfer_stats_data.items():
            if "/" in name:
                self._blocks.labels(*engine, *name.split("/")).inc(count)
