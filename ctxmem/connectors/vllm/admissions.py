"""Rolls back a step whose layerwise load failed.

vLLM adds pages to its prefix cache before they are loaded, and relies on the loading request to
recompute failed ones before another request reads them. But that request may be aborted, preempted
or overtaken.
"""

from typing import Any


class Admissions:
    """The requests admitted in one step, which are the only ones that can share its loads."""

    def __init__(self, manager: Any, block_tokens: int) -> None:
        self._manager, self._block_tokens = manager, block_tokens
        self._tables: list[tuple[Any, list[int]]] = []

    def add(self, request: Any, blocks: Any) -> None:
        (table,) = blocks.get_block_ids()
        self._tables.append((request, table))

    def settle(self, invalid_pages: set[int]) -> None:
        tables, self._tables = self._tables, []
        for request, table in tables if invalid_pages else ():
            first = next((i for i, page in enumerate(table) if page in invalid_pages), None)
            if first is not None:
                self._manager.evict_blocks(set(table[first:]))
                valid_tokens = first * self._block_tokens
                request.num_computed_tokens = min(request.num_computed_tokens, valid_tokens)
