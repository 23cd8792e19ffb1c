"""The weka (AgentX), Mooncake, AIPerf and Bailian formats."""

import abc
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from hashlib import sha256
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic_core import PydanticCustomError

from ctxmem.workload.records import NUMBER, Location, Record
from ctxmem.workload.traces.forest import NO_BLOCK, Forest
from ctxmem.workload.traces.trace import Hint, Recording, Session, Turn, to_ms

UNTIMED_GAP_MS = 1000

_HINTS = {"tool_use": Hint.TOOL_CALL, "end_turn": Hint.PERSON}


def _quoted(value: object) -> object:
    if not isinstance(value, str):
        raise PydanticCustomError("ids", "Input should be a list of whole numbers")
    return value


Ids = Annotated[str, BeforeValidator(_quoted)]  # see quote_id_lists
Time = Annotated[float, Field(ge=0, le=10**13), NUMBER]  # NaN fails both bounds
Tokens = Annotated[int, Field(ge=0, le=2**32), NUMBER]


class _Fields(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)


class _WekaSession(_Fields):
    id: str | None = None
    block_size: Annotated[int, Field(ge=1, le=2**20), NUMBER] | None = None
    hash_id_scope: str | None = None
    started_at: Time | None = None
    requests: list[Any]


class _WekaSubagent(_Fields):
    t: Time
    requests: list[Any] | None = None


class _WekaRequest(_Fields):
    t: Time
    hash_ids: Ids
    input_tokens: Tokens | None = Field(None, alias="in")
    output_tokens: Tokens | None = Field(None, alias="out")
    model: str | None = None
    stop: str | None = None
    api_time: Time | None = None
    cached: Tokens | None = None
    preamble_id: Annotated[int, Field(ge=0, lt=2**63), NUMBER] = 0


class _UntimedRequest(_Fields):
    hash_ids: Ids
    input_length: Tokens | None = None
    output_length: Tokens | None = None


class _MooncakeRequest(_UntimedRequest):
    timestamp: Time


class _AiperfRequest(_UntimedRequest):
    session_id: str | None = None
    timestamp: Time | None = None
    delay: Time | None = None


class _BailianRequest(_MooncakeRequest):
    chat_id: str
    parent_chat_id: str | None = None


class Reader(abc.ABC):
    """Takes the records of one format, a file at a time."""

    format: str
    usual_block_tokens: int

    def __init__(self, block_tokens: int | None) -> None:
        self._given_block_tokens = block_tokens
        self._block_tokens = block_tokens or self.usual_block_tokens
        self._forest = Forest()
        self._sessions: list[Session] = []

    @abc.abstractmethod
    def read_file(self, name: str, records: Iterator[Record]) -> None:
        """Reads one file. `name` has neither the folder nor a compression suffix."""

    def finish(self) -> Recording:
        return Recording(self.format, self._block_tokens, self._forest, self._sessions)

    def _add_chain(self, ids: str, record: Record, at: Location = ()) -> int:
        try:
            return self._forest.add(ids)
        except ValueError as error:
            raise record.error(str(error), [*at, "hash_ids"]) from None

    def _turn(self, time_ms: int, leaf: int, tokens_in: int | None, tokens_out: int | None) -> Turn:
        if tokens_in is None:
            tokens_in = self._forest.depth(leaf) * self._block_tokens
        return Turn(time_ms, leaf, tokens_in, tokens_out or 0)


class WekaReader(Reader):
    """A record is a session, with a clock and ids of its own unless it says otherwise."""

    format, usual_block_tokens = "weka", 64

    def __init__(self, block_tokens: int | None) -> None:
        super().__init__(block_tokens)
        self._file_names: list[str] = []
        self._models: set[str] = set()
        self._all_dated, self._global_ids = True, False

    def read_file(self, name: str, records: Iterator[Record]) -> None:
        sessions: list[Session] = []
        for record in records:
            sessions.append(self._session(record, f"{name} #{len(sessions) + 1}"))
            self._sessions.append(sessions[-1])
        # Sessions that share a file are ordered as if each were in a file named after its id.
        self._file_names += [name] if len(sessions) == 1 else [f"{s.name}.json" for s in sessions]

    def finish(self) -> Recording:
        digests = [sha256(n.encode(errors="surrogatepass")).digest() for n in self._file_names]
        order = sorted(range(len(digests)), key=digests.__getitem__)
        sessions = [self._sessions[number] for number in order]
        if self._all_dated:
            sessions.sort(key=lambda session: min((t.time_ms for t in session.turns), default=0))
        return Recording(
            self.format, self._block_tokens, self._forest, sessions, self._models, self._all_dated
        )

    def _session(self, record: Record, default_name: str) -> Session:
        fields = record.parse(_WekaSession)
        size = self._given_block_tokens or fields.block_size or self._block_tokens
        if self._sessions and size != self._block_tokens:
            cause = f"{size}, but earlier sessions have {self._block_tokens}"
            raise record.error(cause, ["block_size"])
        self._block_tokens = size
        were_global, self._global_ids = self._global_ids, fields.hash_id_scope == "global"
        if not (were_global and self._global_ids):
            self._forest.new_scope()
        self._all_dated &= fields.started_at is not None
        start = to_ms(fields.started_at or 0)
        turns = self._turns(record, fields.requests, ["requests"], began=0.0)
        dated = [turn._replace(time_ms=start + turn.time_ms) for turn in turns]
        return Session(fields.id or default_name, dated)

    def _turns(
        self, record: Record, entries: list[Any], at: Location, began: float
    ) -> Iterator[Turn]:
        """Yields the turns of an agent or subagent that started at time `began`."""
        offset = None
        for index, entry in enumerate(entries):
            here = [*at, index]
            nested = isinstance(entry, dict) and (
                entry.get("type") == "subagent" or entry.get("requests")
            )
            fields = (
                record.parse(_WekaSubagent, here) if nested else record.parse(_WekaRequest, here)
            )
            if offset is None:  # some captures count from the subagent's start, others do not
                offset = began if fields.t < began else 0.0
            if isinstance(fields, _WekaSubagent):
                inner = fields.requests or []
                yield from self._turns(record, inner, [*here, "requests"], offset + fields.t)
                continue
            if fields.model:
                self._models.add(fields.model)
            leaf = self._add_chain(fields.hash_ids, record, here)
            turn = self._turn(
                to_ms(offset + fields.t), leaf, fields.input_tokens, fields.output_tokens
            )
            hint = _HINTS.get(fields.stop or "", Hint.NONE)
            yield turn._replace(
                hint=hint,
                response_ms=to_ms(fields.api_time or 0),
                model=zlib.crc32((fields.model or "").encode(errors="replace")),
                cached_tokens=-1 if fields.cached is None else fields.cached,
                preamble=fields.preamble_id,
            )


class MooncakeReader(Reader):
    """A record is a request. Nothing names its session, so that is inferred from its prefix."""

    format, usual_block_tokens = "mooncake", 512

    _timed = True

    def read_file(self, name: str, records: Iterator[Record]) -> None:
        forest, timed = self._forest, True
        forest.new_scope()
        firsts: list[int] = []  # the first block number that each request added
        origins: list[tuple[Session, int]] = []  # each request's session and chain length
        for number, record in enumerate(records, start=1):
            if number == 1 and record.value.get("timestamp") is None:
                timed = self._timed = False
            fields = record.parse(_MooncakeRequest) if timed else record.parse(_UntimedRequest)
            known = len(forest)
            leaf = self._add_chain(fields.hash_ids, record)
            shared = forest.parent(known) if leaf >= known else leaf
            session = None
            if (depth := forest.depth(shared)) >= 2:
                origin, length = origins[bisect_right(firsts, shared) - 1]
                session = origin if 2 * depth >= length else None
            if session is None:
                self._sessions.append(session := Session(f"{name} #{number}"))
            firsts.append(known)
            origins.append((session, forest.depth(leaf)))
            time_ms = to_ms(getattr(fields, "timestamp", number * UNTIMED_GAP_MS) / 1000)
            turn = self._turn(time_ms, leaf, fields.input_length, fields.output_length)
            session.turns.append(turn._replace(order=number))

    def finish(self) -> Recording:
        recording = super().finish()
        recording.named_sessions, recording.timed = False, self._timed
        return recording


class AiperfReader(Reader):
    """Mooncake's records with a `session_id`. A later turn has a delay, and only its new blocks."""

    format, usual_block_tokens = "aiperf", 512

    _all_dated, _timed = True, False

    def read_file(self, name: str, records: Iterator[Record]) -> None:
        self._forest.new_scope()
        known: dict[str | None, tuple[Session, str]] = {}  # with its prompt's ids so far
        for number, record in enumerate(records, start=1):
            fields = record.parse(_AiperfRequest)
            session, before = known.get(fields.session_id, (None, ""))
            if session is None:
                self._sessions.append(session := Session(fields.session_id or f"{name} #{number}"))
                self._all_dated &= fields.timestamp is not None
            self._timed |= fields.timestamp is not None or fields.delay is not None
            last = session.turns[-1] if session.turns else Turn(0, NO_BLOCK, 0, 0)
            ids, tokens = fields.hash_ids.strip(), fields.input_length
            # A turn that starts with the session's first block is a whole prompt.
            if before and ids.partition(",")[0].strip() != before.partition(",")[0].strip():
                ids = f"{before},{ids}" if ids else before
                tokens = tokens and tokens + last.input_tokens
            if fields.session_id is not None:
                known[fields.session_id] = session, ids
            gap = UNTIMED_GAP_MS if fields.delay is None else fields.delay
            ms = last.time_ms + gap if fields.timestamp is None else fields.timestamp
            leaf = self._add_chain(ids, record)
            turn = self._turn(to_ms(ms / 1000), leaf, tokens, fields.output_length)
            session.turns.append(turn._replace(order=number))

    def finish(self) -> Recording:
        recording = super().finish()
        recording.shared_clock, recording.timed = self._all_dated, self._timed
        return recording


class BailianReader(Reader):
    """A record is a request that names the one before it in its chat."""

    format, usual_block_tokens = "bailian", 16

    def read_file(self, name: str, records: Iterator[Record]) -> None:
        self._forest.new_scope()
        session_of: dict[str | None, Session] = {}
        for number, record in enumerate(records, start=1):
            fields = record.parse(_BailianRequest)
            session = session_of.get(fields.parent_chat_id)
            if session is None:
                self._sessions.append(session := Session(fields.chat_id))
            session_of[fields.chat_id] = session
            leaf = self._add_chain(fields.hash_ids, record)
            time_ms = to_ms(fields.timestamp)
            turn = self._turn(time_ms, leaf, fields.input_length, fields.output_length)
            session.turns.append(turn._replace(order=number))


def reader_for(record: Record) -> type[Reader] | None:
    if isinstance(record.value, dict):
        if "requests" in record.value:
            return WekaReader
        if "chat_id" in record.value:
            return BailianReader
        if "hash_ids" in record.value:
            return AiperfReader if "session_id" in record.value else MooncakeReader
    return None
