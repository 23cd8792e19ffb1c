"""The cold tiers' counters."""

import threading

NAMES = (
    "flash_written_bytes_total",
    "flash_read_bytes_total",
    "flash_errors_total",
    "object_written_bytes_total",
    "object_read_bytes_total",
    "object_errors_total",
    "damaged_blocks_total",
    "damaged_segments_total",
    "rewritten_blocks_total",
    "reclaimed_segments_total",
    "turned_away_blocks_total",
    "oversized_blocks_total",
    "purged_blocks_total",
)


class Counters:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts = dict.fromkeys(NAMES, 0)

    def add(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self._counts[f"{name}_total"] += amount

    def counts(self) -> dict[str, int]:
        with self._lock:
            return dict(self._counts)
