"""The formats in which a record is one request: Mooncake, AIPerf and Bailian.

Their files have millions of records, so each batch is validated and converted a field at a time.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import ConfigDict, TypeAdapter

from ctxmem.workload.records import Batch
from ctxmem.workload.traces.forest import NO_BLOCK
from ctxmem.workload.traces.reader import Ids, Reader, Time, Tokens
from ctxmem.workload.traces.trace import Counts, Recording, Turn, turn_rows

UNTIMED_GAP_MS = 1000

_NUMBERS_AS_TEXT = ConfigDict(coerce_numbers_to_str=True)
_IDS = TypeAdapter(list[Ids])
_TIMES, _OPTIONAL_TIMES = TypeAdapter(list[Time]), TypeAdapter(list[Time | None])
_OPTIONAL_TOKENS = TypeAdapter(list[Tokens | None])
_NAMES = TypeAdapter(list[str], config=_NUMBERS_AS_TEXT)
_OPTIONAL_NAMES = TypeAdapter(list[str | None], config=_NUMBERS_AS_TEXT)
_LEAF = Turn._fields.index("leaf")


class _RequestReader(Reader):
    def _rows(
        self,
        batch: Batch,
        first_number: int,
        times_ms: Sequence[float],
        prompts: Sequence[str],
        input_tokens: Sequence[int | None],
    ) -> Counts:
        """Adds the prompts to the forest, and returns the batch's turns."""
        leaves: list[int] = []
        try:
            leaves.extend(map(self._forest.add_ids, prompts))
        except ValueError as error:
            raise batch.record(len(leaves)).error(str(error), ["hash_ids"]) from None
        depth, block_tokens = self._forest.depth, self._recording.block_tokens
        return turn_rows(
            len(leaves),
            time_ms=np.floor(np.add(times_ms, 0.5)),
            leaf=leaves,
            input_tokens=[
                depth(leaf) * block_tokens if tokens is None else tokens
                for leaf, tokens in zip(leaves, input_tokens, strict=True)
            ],
            output_tokens=[n or 0 for n in batch.column("output_length", _OPTIONAL_TOKENS)],
            order=np.arange(first_number, first_number + len(leaves)),
        )

    def _new_session(self, name: str) -> int:
        self._recording.session_names.append(name)
        return len(self._recording.session_names) - 1


class MooncakeReader(_RequestReader):
    """Nothing names a request's session, so that is inferred from its prefix."""

    format, usual_block_tokens = "mooncake", 512

    def read_file(self, name: str, batches: Iterator[Batch]) -> None:
        self._forest.new_scope()
        first_block, number, timed, parts = len(self._forest), 1, True, []
        for batch in batches:
            if number == 1 and batch.values[0].get("timestamp") is None:
                timed = self._recording.timed = False
            numbers = range(number, number + len(batch.values))
            times = (
                batch.column("timestamp", _TIMES)
                if timed
                else [one * float(UNTIMED_GAP_MS) for one in numbers]
            )
            prompts = batch.column("hash_ids", _IDS)
            tokens = batch.column("input_length", _OPTIONAL_TOKENS)
            parts.append(self._rows(batch, number, times, prompts, tokens))
            number = numbers.stop
        rows = np.concatenate(parts)
        openers, sessions = np.unique(self._openers(rows[:, _LEAF], first_block), False, True)
        self._recording.add_turns(rows, sessions + len(self._recording.session_names))
        self._recording.session_names += [f"{name} #{row + 1}" for row in openers.tolist()]
        self._recording.named_sessions = False

    def _openers(self, leaves: Counts, first_block: int) -> Counts:
        """Returns, for each of a file's requests, the request that opened its session.

        A request continues the one that added the deepest block which it shares, if it shares at
        least two blocks and half of that request's.
        """
        # Blocks are counted from the file's first. The added last entry stands for NO_BLOCK.
        parent, depth = self._forest.arrays(first_block)
        parent = np.append(np.maximum(parent - first_block, NO_BLOCK), NO_BLOCK)
        depth, leaves = np.append(depth, 0), np.maximum(leaves - first_block, NO_BLOCK)
        known_before = np.maximum.accumulate(np.append(0, leaves[:-1] + 1))
        shared = np.where(leaves >= known_before, parent[known_before], leaves)
        origin = np.searchsorted(known_before, shared, "right") - 1
        continues = (depth[shared] >= 2) & (2 * depth[shared] >= depth[leaves[origin]])
        opener: Counts = np.where(continues, origin, np.arange(len(leaves)))
        while ((earlier := opener[opener]) != opener).any():
            opener = earlier
        return opener


@dataclass
class _Conversation:
    """An AIPerf session, up to its latest turn."""

    number: int
    ids: str = ""
    first_id: str = ""  # of that turn, as the file has it
    input_tokens: int = 0
    time_ms: float = 0


class AiperfReader(_RequestReader):
    """Mooncake's records with a `session_id`. A later turn has a delay, and only its new blocks."""

    format, usual_block_tokens = "aiperf", 512

    def __init__(self, block_tokens: int | None) -> None:
        super().__init__(block_tokens)
        self._recording.timed = False
        self._whole_turns = self._appended_turns = 0

    def read_file(self, name: str, batches: Iterator[Batch]) -> None:
        self._forest.new_scope()
        recording, number = self._recording, 1
        known: dict[str | None, _Conversation] = {}
        for batch in batches:
            turns, first_number = [], number
            for session_id, timestamp, delay, ids, tokens in zip(
                batch.column("session_id", _OPTIONAL_NAMES),
                batch.column("timestamp", _OPTIONAL_TIMES),
                batch.column("delay", _OPTIONAL_TIMES),
                batch.column("hash_ids", _IDS),
                batch.column("input_length", _OPTIONAL_TOKENS),
                strict=True,
            ):
                if (talk := known.get(session_id)) is None:
                    talk = _Conversation(self._new_session(session_id or f"{name} #{number}"))
                    recording.shared_clock &= timestamp is not None
                    if session_id is not None:
                        known[session_id] = talk
                recording.timed |= timestamp is not None or delay is not None
                gap = UNTIMED_GAP_MS if delay is None else delay
                talk.time_ms = talk.time_ms + gap if timestamp is None else timestamp
                self._add_to_prompt(talk, ids.strip(), tokens)
                turns.append((talk.number, talk.time_ms, talk.ids, talk.input_tokens))
                number += 1
            sessions, times, prompts, lengths = zip(*turns, strict=True)
            rows = self._rows(batch, first_number, times, prompts, lengths)
            recording.add_turns(rows, np.array(sessions))

    def finish(self) -> Recording:
        if self._appended_turns and self._whole_turns:
            self._recording.warnings.append(
                f"the trace is ambiguous: {self._whole_turns:,} turns seem to have their whole "
                f"prompt, and {self._appended_turns:,} only their new blocks."
            )
        return self._recording

    def _is_whole_prompt(self, talk: _Conversation, first_id: str) -> bool:
        """A turn that starts like the one before it is a whole prompt.

        One that does not may be whole too, after an edit, so it counts as most turns so far have.
        """
        whole = first_id == talk.first_id or self._whole_turns > self._appended_turns
        self._whole_turns += whole
        self._appended_turns += not whole
        return whole

    def _add_to_prompt(self, talk: _Conversation, ids: str, tokens: int | None) -> None:
        first_id = ids.partition(",")[0].strip()
        appends = talk.ids and not (ids and self._is_whole_prompt(talk, first_id))
        talk.first_id = first_id
        if appends:
            ids = f"{talk.ids},{ids}" if ids else talk.ids
            tokens = tokens if tokens is None else tokens + talk.input_tokens
        if tokens is None:
            tokens = (ids.count(",") + bool(ids)) * self._recording.block_tokens
        talk.ids, talk.input_tokens = ids, tokens


class BailianReader(_RequestReader):
    """A request names the one before it in its chat."""

    format, usual_block_tokens = "bailian", 16

    def read_file(self, name: str, batches: Iterator[Batch]) -> None:
        self._forest.new_scope()
        session_of: dict[str | None, int] = {}
        number = 1
        for batch in batches:
            chats, sessions = batch.column("chat_id", _NAMES), []
            parents = batch.column("parent_chat_id", _OPTIONAL_NAMES)
            for chat, parent in zip(chats, parents, strict=True):
                session = session_of[parent] if parent in session_of else self._new_session(chat)
                session_of[chat] = session
                sessions.append(session)
            times = [1000 * seconds for seconds in batch.column("timestamp", _TIMES)]
            prompts = batch.column("hash_ids", _IDS)
            tokens = batch.column("input_length", _OPTIONAL_TOKENS)
            rows = self._rows(batch, number, times, prompts, tokens)
            self._recording.add_turns(rows, np.array(sessions))
            number += len(rows)
