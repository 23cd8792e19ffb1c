"""Chooses the blocks to store, and keeps vLLM from reusing their pages until every rank is done."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig

from ctxmem.client import locations
from ctxmem.connectors.meter import Meter
from ctxmem.connectors.vllm.groups import Group, Kind
from ctxmem.connectors.vllm.messages import Blocks, Report, Save
from ctxmem.connectors.vllm.tracked import Tracked

# Well below the number of pending calls at which the client blocks its caller.
_MAX_SAVES = 1024


@dataclass
class _Hold:
    tracked: Tracked
    blocks: list[Any]
    ranks_left: int


class Saves:
    def __init__(
        self,
        config: VllmConfig,
        manager: Any,
        groups: Sequence[Group],
        counts: Counter[str],
        meter: Meter,
    ) -> None:
        self._pool, self._groups, self._counts = manager.block_pool, groups, counts
        self._meter = meter
        self._tables = [each.req_to_blocks for each in manager.coordinator.single_type_managers]
        self._ranks = config.parallel_config.world_size
        # A draft model may still rewrite the KV of this many trailing tokens.
        self._unsettled = max(0, config.num_prefill_lookahead_tokens - 1)
        # With speculation or ReplaySSM, a page written during decode may not hold the state at its
        # block's end.
        self._decode_leaves_states = not (
            config.speculative_config or config.cache_config.use_replayssm
        )
        self._numbers = itertools.count()
        self._unsent: list[Save] = []
        self._holds: dict[int, _Hold] = {}
        self._held_blocks = 0
        self.last_one_failed = False

    def __bool__(self) -> bool:
        return bool(self._holds)

    def hold_free_pages(self) -> bool:
        """Returns whether finishing the saves would free pages, so vLLM need not preempt."""
        return any(block.ref_cnt == 1 for hold in self._holds.values() for block in hold.blocks)

    def advance(self, tracked: Tracked) -> None:
        """Saves the blocks that will be complete once the step being scheduled has run."""
        tokens = min(tracked.scheduled_tokens - self._unsettled, tracked.nameable_tokens)
        due = [g for g in self._groups if tokens // g.block_tokens > tracked.next_to_save[g.number]]
        if not due:
            return
        if self._congested():
            if tracked.request.is_finished():
                tracked.all_saved = False
                self._counts["dropped_saves"] += 1
                unsaved = (tokens // g.block_tokens - tracked.next_to_save[g.number] for g in due)
                self._meter.drop("save", sum(unsaved))
            return
        for group in due:
            start, stop = tracked.next_to_save[group.number], tokens // group.block_tokens
            tracked.next_to_save[group.number] = stop
            if group.kind is Kind.STATE:
                decoded = -(-tracked.admitted_tokens // group.block_tokens) - 1
                start = max(start, decoded) if self._decode_leaves_states else stop
            table = self._tables[group.number].get(tracked.request.request_id, ())
            useful = group.useful(start, min(stop, len(table))).tolist()
            self._save(tracked, group, {index: table[index] for index in useful})

    def take_states(self, tracked: Tracked, offers: Iterable[tuple[int, int, int]]) -> None:
        """Saves the recurrent states that vLLM kept during a prefill: (group, page, position)."""
        for number, page, end in offers:
            group = next(group for group in self._groups if group.number == number)
            blocks, rest = divmod(end, group.block_tokens)
            if not rest and end <= tracked.nameable_tokens and not self._congested():
                self._save(tracked, group, {blocks - 1: self._pool.blocks[page]})

    def take_unsent(self) -> list[Save]:
        saves, self._unsent = self._unsent, []
        return saves

    def withdraw_unsent(self) -> None:
        for save in self.take_unsent():
            self._release(save.number)

    def settle(self, report: Report) -> Iterator[Tracked]:
        """Yields the request of each save that has ended on all ranks."""
        for number, ranks in report.ended_saves.items():
            hold = self._holds[number]
            self.last_one_failed = number in report.failed_saves
            if self.last_one_failed:
                hold.tracked.all_saved = False
                self._counts["failed_saves"] += 1
            hold.ranks_left -= ranks
            if not hold.ranks_left:
                self._release(number)
                yield hold.tracked

    def _congested(self) -> bool:
        """Returns whether to hold off saving, so that a slow node cannot tie up all the pages."""
        return len(self._holds) >= _MAX_SAVES or 2 * self._held_blocks > self._pool.num_gpu_blocks

    def _save(self, tracked: Tracked, group: Group, table: Mapping[int, Any]) -> None:
        """`table` maps a block's index in the request to vLLM's block."""
        stored = tracked.stored[group.number]
        wanted = [
            index
            for index, block in table.items()
            if not block.is_null and not (index < len(stored) and stored[index])
        ]
        if not wanted:
            return
        chained = group.kind is Kind.FULL
        if chained:  # a chained put may have no gaps; the node skips blocks that it has
            wanted = list(range(wanted[0], wanted[-1] + 1))
        keys, blocks = tracked.keys(group, wanted[-1] + 1), [table[index] for index in wanted]
        parent = keys[wanted[0] - 1].copy() if chained and wanted[0] else None
        # Windows and states may lie on any node, so their session's hints must go to all.
        alone = all(each.kind is Kind.FULL for each in self._groups)
        places = locations.for_put(
            group.shards if chained else (),
            keys[wanted],
            parent,
            tracked.session if alone else None,
        )
        save = Save(
            next(self._numbers),
            tracked.adapter,
            Blocks(group.number, keys[wanted], [block.block_id for block in blocks], places),
            parent=parent,
            salt=tracked.request.cache_salt,
            session=tracked.session,
        )
        self._pool.touch(blocks)
        self._holds[save.number] = _Hold(tracked, blocks, self._ranks)
        self._held_blocks += len(blocks)
        self._unsent.append(save)
        tracked.saves_under_way += 1
        self._counts["offered_blocks"] += len(blocks)

    def _release(self, number: int) -> None:
        hold = self._holds.pop(number)
        self._pool.free_blocks(reversed(hold.blocks))  # so that vLLM evicts the tail first
        self._held_blocks -= len(hold.blocks)
        hold.tracked.saves_under_way -= 1
