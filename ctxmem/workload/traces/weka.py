"""The weka format, which AgentX and `ctxmem record` write too."""

import zlib
from collections.abc import Iterator
from hashlib import sha256
from itertools import chain
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from ctxmem.workload.records import NUMBER, Batch, Location, Record
from ctxmem.workload.traces import reader
from ctxmem.workload.traces.reader import Ids, Reader
from ctxmem.workload.traces.trace import Hint, Recording, Turn, to_ms

_HINTS = {"tool_use": Hint.TOOL_CALL, "end_turn": Hint.PERSON}

Time = Annotated[reader.Time, NUMBER]
Tokens = Annotated[reader.Tokens, NUMBER]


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


class _Session(NamedTuple):
    name: str
    turns: list[Turn]


class WekaReader(Reader):
    """A record is a session, with a clock and ids of its own unless it says otherwise."""

    format, usual_block_tokens = "weka", 64

    def __init__(self, block_tokens: int | None) -> None:
        super().__init__(block_tokens)
        self._sessions: list[_Session] = []
        self._file_names: list[str] = []
        self._global_ids = False

    def read_file(self, name: str, batches: Iterator[Batch]) -> None:
        sessions: list[_Session] = []
        for record in chain.from_iterable(batches):
            sessions.append(self._session(record, f"{name} #{len(sessions) + 1}"))
            self._sessions.append(sessions[-1])
        # Sessions that share a file are ordered as if each were in a file named after its id.
        self._file_names += [name] if len(sessions) == 1 else [f"{s.name}.json" for s in sessions]

    def finish(self) -> Recording:
        digests = [sha256(n.encode(errors="surrogatepass")).digest() for n in self._file_names]
        order = sorted(range(len(digests)), key=digests.__getitem__)
        sessions = [self._sessions[number] for number in order]
        if self._recording.shared_clock:
            sessions.sort(key=lambda session: min((t.time_ms for t in session.turns), default=0))
        for session in sessions:
            self._recording.add_session(*session)
        return self._recording

    def _session(self, record: Record, default_name: str) -> _Session:
        fields = record.parse(_WekaSession)
        size = self._given_block_tokens or fields.block_size or self._recording.block_tokens
        if self._sessions and size != self._recording.block_tokens:
            cause = f"{size}, but earlier sessions have {self._recording.block_tokens}"
            raise record.error(cause, ["block_size"])
        self._recording.block_tokens = size
        were_global, self._global_ids = self._global_ids, fields.hash_id_scope == "global"
        if not (were_global and self._global_ids):
            self._forest.new_scope()
        self._recording.shared_clock &= fields.started_at is not None
        start = to_ms(fields.started_at or 0)
        turns = self._turns(record, fields.requests, ["requests"], began=0.0)
        dated = [turn._replace(time_ms=start + turn.time_ms) for turn in turns]
        return _Session(fields.id or default_name, dated)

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
            try:
                yield self._turn(fields, offset)
            except ValueError as error:
                raise record.error(str(error), [*here, "hash_ids"]) from None

    def _turn(self, fields: _WekaRequest, offset: float) -> Turn:
        if fields.model:
            self._recording.models.add(fields.model)
        leaf = self._forest.add_ids(fields.hash_ids)
        in_blocks = self._forest.depth(leaf) * self._recording.block_tokens
        return Turn(
            to_ms(offset + fields.t),
            leaf,
            in_blocks if fields.input_tokens is None else fields.input_tokens,
            fields.output_tokens or 0,
            hint=_HINTS.get(fields.stop or "", Hint.NONE),
            response_ms=to_ms(fields.api_time or 0),
            model=zlib.crc32((fields.model or "").encode(errors="replace")),
            cached_tokens=-1 if fields.cached is None else fields.cached,
            preamble=fields.preamble_id,
        )
