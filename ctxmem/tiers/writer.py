"""Write-behind: new blocks go from the arena to a log, compressed and encrypted on the way."""

import contextlib
import threading
from collections.abc import Iterator

import numpy as np

from ctxmem import _native
from ctxmem.index.manifest import Manifest
from ctxmem.index.selectors import identity_of
from ctxmem.tiers import compression
from ctxmem.tiers.buffers import Arena, Buffer, Scratch
from ctxmem.tiers.compression import Codec
from ctxmem.tiers.log import MAX_EXTENT_BLOCKS, Log
from ctxmem.tiers.segments import Segments
from ctxmem.tiers.volume import NoRoomError, Volume
from ctxmem.tiers.worth import Worth, as_worth

IDLE_SECONDS = 1.0


class Writer:
    """One writer thread. A volume has two, so one encodes while the other waits for the disk."""

    def __init__(
        self, volume: Volume, segments: Segments, arena: Arena, setting: compression.Setting
    ) -> None:
        self.log = Log(volume, segments)
        self._volume, self._arena, self._setting = volume, arena, setting
        self._port, self._counters = segments.port, segments.counters
        self._gathered, self._packed = Scratch(), Scratch()

    def run(self, stopping: threading.Event) -> None:
        volume = self._volume
        while not stopping.is_set():
            with volume.changed:
                ready = volume.changed.wait_for(
                    lambda: stopping.is_set() or (volume.writable and volume.has_room), IDLE_SECONDS
                )
            most = self.log.extent_bytes, MAX_EXTENT_BLOCKS
            batch = self._port.take_dirty(*most, IDLE_SECONDS) if ready else None
            with self.log.lock, contextlib.suppress(OSError):  # the log has reported it
                if batch is None:
                    self.log.on_idle()
                else:
                    self._write(batch)

    def _write(self, batch: _native.Batch) -> None:
        with self._arena.borrow(batch) as (blocks, pieces):
            if not self._volume.writable:
                return self._port.put_back(batch)
            chosen = np.flatnonzero(self._admit(batch, blocks))
            if not len(chosen):
                return
            try:
                with self.log.choosing(
                    blocks.select(chosen), int(blocks.rows["size"][chosen].sum())
                ):
                    chosen = chosen[as_worth(self._port.appraise(batch))[chosen] != Worth.DEAD]
                if not len(chosen):
                    return
                manifest = blocks.select(chosen)
                segment = self.log.append(
                    manifest, self._pack(manifest, [pieces[i] for i in chosen])
                )
            except (NoRoomError, OSError):
                return self._port.put_back(batch)
            blocks.rows[chosen] = manifest.rows
            self._port.written(batch, segment.id, blocks.row_bytes)

    def _admit(self, batch: _native.Batch, blocks: Manifest) -> np.typing.NDArray[np.bool_]:
        worth = as_worth(self._port.appraise(batch))
        fits = blocks.rows["size"] <= self._volume.largest_block
        affordable = worth >= self._volume.endurance.admits_from()
        self._counters.add("oversized_blocks", int((~fits).sum()))
        self._counters.add("turned_away_blocks", int((~affordable & (worth != Worth.DEAD)).sum()))
        return np.logical_and(fits, affordable)

    def _pack(self, manifest: Manifest, blocks: list[list[Buffer]]) -> Iterator[tuple[int, Buffer]]:
        codecs = [
            compression.choose(self._setting, identity_of(o.space).dtype) for o in manifest.origins
        ]
        for origin, pieces in zip(manifest.rows["origin"].tolist(), blocks, strict=True):
            block, codec = pieces[0], codecs[origin]
            if len(pieces) > 1:
                block = np.concatenate(pieces, out=self._gathered.take(sum(map(len, pieces))))
            packed = self._packed.take(len(block)) if codec != Codec.RAW else block
            length = compression.compress(codec, block, packed) if codec != Codec.RAW else None
            yield (Codec.RAW, block) if length is None else (codec, packed[:length])


def sync_for_flushes(port: _native.TierPort, logs: list[Log], stopping: threading.Event) -> None:
    """Syncs the logs for each flush.

    An error needs no handling here: the log counts its lost blocks, which makes the flush return
    False.
    """
    while not stopping.is_set():
        if ticket := port.take_sync(60):
            for log in logs:
                with log.lock, contextlib.suppress(OSError):
                    log.sync()
            port.synced(ticket)
