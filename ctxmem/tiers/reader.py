"""Fills the blocks that gets and prefetches ask for. Here a tier's errors become misses."""

import functools
import itertools

import numpy as np

from ctxmem import _native
from ctxmem._native import LoadOutcome
from ctxmem.tiers import compression
from ctxmem.tiers.buffers import Arena, Buffer, Scratch
from ctxmem.tiers.cipher import DamagedError
from ctxmem.tiers.compression import Codec
from ctxmem.tiers.format import Format, Record, read_records, records_of
from ctxmem.tiers.segments import Segments
from ctxmem.tiers.volume import KINDS, Kind, Segment

# The values of the native TierPort::Outcome.
BATCH_BYTES = {"flash": 2 << 20, "object": 4 << 20}
BATCH_BLOCKS = 512


class Reader:
    """One reader thread. Several run at once, to overlap reading, decrypting and decoding."""

    def __init__(self, kind: Kind, segments: Segments, arena: Arena) -> None:
        self._kind, self._segments, self._arena = kind, segments, arena
        self._stored, self._packed, self._whole = Scratch(), Scratch(), Scratch()

    def run(self) -> None:
        port, tier = self._segments.port, KINDS[self._kind]
        while batch := port.take_faults(tier, BATCH_BYTES[self._kind], BATCH_BLOCKS):
            self._load(batch)

    def _load(self, batch: _native.Batch) -> None:
        with self._arena.borrow(batch) as (manifest, pieces):
            records, homes = records_of(manifest), batch.segments
            outcomes = np.full(len(records), LoadOutcome.FAILED, np.uint8)
            in_order = sorted(range(len(records)), key=lambda i: (homes[i], records[i].offset))
            for home, group in itertools.groupby(in_order, homes.__getitem__):
                segment, numbers = self._segments.by_id(home), list(group)
                if segment is not None and segment.volume.readable:
                    done = self._read(
                        segment, [records[i] for i in numbers], [pieces[i] for i in numbers]
                    )
                    outcomes[numbers[: len(done)]] = done
            self._segments.port.loaded(batch, outcomes)

    def _read(
        self, segment: Segment, records: list[Record], blocks: list[list[Buffer]]
    ) -> list[int]:
        form, outcomes = self._segments.format(segment), []
        stored = read_records(functools.partial(segment.read, self._stored), records)
        try:
            for (record, sealed), pieces in zip(stored, blocks, strict=True):
                outcomes.append(self._decode(form, record, sealed, pieces))
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not segment.sealed:
                # Make its log close the segment, since only a sealed one can be forgotten.
                segment.stale = True
            if not segment.removed:
                segment.volume.report(error, writing=False)
        if LoadOutcome.DAMAGED in outcomes:
            # Have the segment rewritten, or a restart would index the damaged records again.
            segment.stale = True
        return outcomes

    def _decode(self, form: Format, record: Record, sealed: Buffer, pieces: list[Buffer]) -> int:
        block = pieces[0] if len(pieces) == 1 else self._whole.take(record.size)
        try:
            if record.codec == Codec.RAW:
                form.open_record(record, sealed, block)
            else:
                compression.decompress(
                    Codec(record.codec), form.unpack(record, sealed, self._packed), block
                )
        except (DamagedError, ValueError):
            self._segments.counters.add("damaged_blocks")
            return LoadOutcome.DAMAGED
        if len(pieces) > 1:
            for piece in pieces:
                piece[:], block = block[: len(piece)], block[len(piece) :]
        return LoadOutcome.FILLED
