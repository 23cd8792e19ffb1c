"""Fills the blocks that gets and prefetches ask for. Here a tier's errors become misses."""

from ctxmem import _native
from ctxmem.tiers.records import as_os_error
from ctxmem.tiers.segment import State
from ctxmem.tiers.segments import Segments
from ctxmem.tiers.volume import KINDS, Kind

BATCH_BYTES = {"flash": 2 << 20, "object": 4 << 20}


def serve_loads(kind: Kind, segments: Segments) -> None:
    """Runs one reader until the port closes. It takes the GIL only to report trouble."""

    def report(segment_id: int, damaged_blocks: int, raised: BaseException | None) -> None:
        error = as_os_error(raised)
        segments.counters.add("damaged_blocks", damaged_blocks)
        if (segment := segments.by_id(segment_id)) is None:
            return
        missing = isinstance(error, FileNotFoundError)
        # Reclaim deletes a stale segment's file while reads of it may be under way.
        if error and not (missing and segment.state in (State.STALE, State.REMOVED)):
            segment.volume.report(error, writing=False)
        # Without a rewrite, a restart would index damaged records again. An open segment whose file
        # has gone must be ended by its log, since only then can it be forgotten.
        if damaged_blocks or (missing and segment.state is State.OPEN):
            segments.condemn(segment)

    _native.Reader(segments.files).serve(segments.port, KINDS[kind], BATCH_BYTES[kind], report)
