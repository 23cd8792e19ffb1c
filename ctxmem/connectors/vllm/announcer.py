"""Decides when a connector tells routers of a request's blocks."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vllm.config import VllmConfig

from ctxmem.connectors.vllm.events import BlockEvents
from ctxmem.connectors.vllm.groups import Group, Kind, leading
from ctxmem.connectors.vllm.tracked import Tracked
from ctxmem.types.arguments import Keys
from ctxmem.types.keys import split_keys


class Announcer:
    """Does nothing unless vLLM publishes KV events. Covers the first full-attention group only."""

    def __init__(
        self, config: VllmConfig, groups: Sequence[Group], hash_tokens: int, blocks_a_key: int = 1
    ) -> None:
        self._group = group = next((g for g in groups if g.kind is Kind.FULL), groups[0])
        self._events = None
        wanted = config.kv_events_config and config.kv_events_config.enable_kv_cache_events
        if wanted and group.kind is Kind.FULL:
            block_tokens = group.block_tokens // blocks_a_key
            self._events = BlockEvents(
                self._exists, group.number, block_tokens, hash_tokens, blocks_a_key
            )

    def found(self, tracked: Tracked) -> None:
        if self._events:
            blocks = leading(tracked.stored[self._group.number])
            self._events.held(tracked.request, tracked.keys(self._group, blocks))

    def saved(self, tracked: Tracked) -> None:
        """Announces saved blocks after the prompt and when the request ends.

        It does not do so on every save, since each announcement walks the whole chain.
        """
        if not self._events or tracked.saves_under_way or not tracked.all_saved:
            return
        request, blocks = tracked.request, tracked.next_to_save[self._group.number]
        has_prompt = blocks >= request.num_prompt_tokens // self._group.block_tokens
        if request.is_finished() or (has_prompt and not tracked.prompt_announced):
            tracked.prompt_announced = True
            self._events.held(request, tracked.keys(self._group, blocks))

    def lost(self, keys: Collection[bytes] | None) -> None:
        """Withdraws these blocks from routers, or all blocks if `keys` is None."""
        if self._events and keys is None:
            self._events.lost()
        elif self._events and keys:
            self._events.lost(split_keys(b"".join(keys)))

    def take(self) -> list[Any]:
        return self._events.take() if self._events else []

    def close(self) -> None:
        if self._events:
            self._events.close()

    def _exists(self, keys: Keys) -> NDArray[np.bool_]:
        answers = [shard.exists(keys, peek=True) for shard in self._group.shards]
        return np.asarray(np.logical_and.reduce(answers))
