"""Counts for the "KV Transfer metrics" line of vLLM's log."""

from collections import Counter
from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorStats


@dataclass
class Stats(KVConnectorStats):
    data: dict[str, int]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "Stats") -> "Stats":
        return Stats(dict(Counter(self.data) + Counter(other.data)))

    def reduce(self) -> dict[str, int]:
        return self.data

    def is_empty(self) -> bool:
        return not self.data
