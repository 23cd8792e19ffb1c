"""A segment at run time, and the states that it goes through."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

from ctxmem.index.manifest import Manifest
from ctxmem.tiers.buffers import Buffer, Scratch
from ctxmem.tiers.format import Header, segment_name

if TYPE_CHECKING:
    from ctxmem.tiers.volume import Volume


class State(Enum):
    """A log owns the segment in the first two states, and its volume's manager in the others."""

    OPEN = auto()
    DAMAGED = auto()  # while it was open, so its log must end it
    LOADING = auto()  # it was found on its volume, and the store does not know its blocks yet
    SEALED = auto()  # nothing needs doing
    UNCHECKED = auto()  # a tombstone may cover some of its records
    STALE = auto()  # it is damaged, holds purged records or is being reclaimed, so it must go
    REMOVED = auto()


NEXT_STATES = {
    State.OPEN: {State.DAMAGED, State.SEALED, State.STALE, State.REMOVED},
    State.DAMAGED: {State.STALE, State.REMOVED},
    State.LOADING: {State.SEALED, State.STALE, State.REMOVED},
    State.SEALED: {State.UNCHECKED, State.STALE, State.REMOVED},
    State.UNCHECKED: {State.SEALED, State.STALE, State.REMOVED},
    State.STALE: {State.REMOVED},
    State.REMOVED: set(),
}
IN_A_LOG = (State.OPEN, State.DAMAGED)
# In these states a segment waits for some work, and may hold purged records.
UNSETTLED = (*IN_A_LOG, State.LOADING, State.UNCHECKED, State.STALE)


@dataclass(eq=False, slots=True)
class Segment:
    id: int  # in the native store
    header: Header
    volume: "Volume"
    size: int
    state: State  # only Segments changes it
    packing: float = 1  # see SegmentTable::Sealed
    failed_reads: int = 0  # of its manager
    # The intact records of a file that has no valid footer. It is not in the index.
    salvaged: Manifest | None = None

    @property
    def serial(self) -> int:
        return self.header.serial

    @property
    def name(self) -> str:
        return segment_name(self.serial)

    def read(self, scratch: Scratch, offset: int, length: int) -> Buffer:
        volume = self.volume
        try:
            return volume.read(self.name, scratch, offset, length)
        except FileNotFoundError:
            if self.volume is volume:
                raise
        # It has moved to the object tier.
        return self.volume.read(self.name, scratch, offset, length)
