"""What the node holds, across its tiers: listing, locating and purging."""

import contextlib
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ctxmem import _native
from ctxmem.index.manifest import Manifest, Origin
from ctxmem.index.selectors import Selector, selectors_of
from ctxmem.tiers.cold import ColdTiers
from ctxmem.tiers.counters import Counters
from ctxmem.tiers.purge import Outcome
from ctxmem.tiers.volume import Segment
from ctxmem.tiers.worth import Worth, as_worth
from ctxmem.types.arguments import Keys
from ctxmem.types.identity import DEFAULT_TENANT, tenant_of, tenant_suffix


@dataclass
class Holding:
    """The blocks of one session in one namespace."""

    blocks: int = 0
    bytes: int = 0
    by_tier: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Place:
    tier: str
    volume: str = ""
    segment: str = ""


class Inventory:
    def __init__(
        self,
        store: _native.Store,
        port: _native.TierPort,
        cold: ColdTiers | None,
        counters: Counters,
        peer: str,
        moving: threading.Lock,
    ) -> None:
        """`peer` is the node that it demotes to. `moving` is held while blocks leave the node."""
        self._store, self._port, self._cold, self._tier_counters = store, port, cold, counters
        self._peer, self._moving = peer, moving

    def is_empty(self) -> bool:
        """A drive that is out of reach may hold anything."""
        cold = self._cold
        if cold and (cold.segments.all() or not all(volume.readable for volume in cold.volumes)):
            return False
        return not self._store.counters()["blocks"]

    def holdings(self, selectors: list[Selector]) -> dict[tuple[bytes, bytes], Holding]:
        """By namespace and session, for the blocks that match every selector."""
        holdings: defaultdict[tuple[bytes, bytes], Holding] = defaultdict(Holding)
        for group in self._store.groups():
            if set(selectors) <= set(
                selectors_of(Origin(group.space, group.session, group.salt, 0))
            ):
                holding = holdings[group.space, group.session]
                holding.blocks += group.blocks
                holding.bytes += group.bytes
                holding.by_tier.update(
                    dram=group.dram_blocks,
                    flash=group.flash_blocks,
                    object=group.object_blocks,
                    peer=group.peer_blocks,
                )
        return holdings

    def locate_keys(self, keys: Keys) -> Iterator[tuple[bytes, Origin, Place]]:
        for number, origin, in_dram, segment_id in self._port.locate(keys):
            found = keys[number].tobytes(), Origin(*origin)
            if in_dram:
                yield *found, Place("dram")
            if self._cold and (segment := self._cold.segments.by_id(segment_id)):
                yield *found, Place(segment.volume.kind, segment.volume.tier.name, segment.name)
            elif self._peer and segment_id:
                yield *found, Place("peer", self._peer)

    def locate(self, selector: Selector) -> Counter[Place]:
        """Blocks by volume."""
        held = sum((holding.by_tier for holding in self.holdings([selector]).values()), Counter())
        places = Counter({Place("dram"): held["dram"], Place("peer", self._peer): held["peer"]})
        for segment, live in self._live_records(selector):
            places[Place(segment.volume.kind, segment.volume.tier.name)] += len(live)
        return +places

    def purge(self, selector: Selector, wait: float) -> tuple[int, Outcome]:
        """Returns how many blocks it hid, and how far the cold tiers have got."""
        hidden = []

        def hide() -> None:
            session, salt = (
                selector.value if selector.field == f else b"" for f in ("session", "salt")
            )
            spaces = [
                space
                for space in self._port.spaces()
                if selector in selectors_of(Origin(space, session, salt, 0))
            ]
            hidden.append(self._port.purge(session or None, salt or None, spaces))

        hide()
        self._unpin(selector)
        with self._moving:  # what was on its way has landed, where a second round finds it
            pass
        outcome = self._cold.purger.purge(selector, hide, wait) if self._cold else Outcome(True, [])
        self._tier_counters.add("purged_blocks", sum(hidden))
        return sum(hidden), outcome

    def _unpin(self, selector: Selector) -> None:
        """A pin would otherwise keep a purged session's name, and its place among the pins."""
        tenant = tenant_suffix(selector.tenant) if selector.tenant else None
        if selector.field == "session":
            self._store.unpin(tenant, selector.value)
        elif selector.field == "tenant" and selector.tenant in ("", selector.value.decode()):
            self._store.unpin(tenant_suffix(selector.value.decode()), None)

    def tenants(self) -> set[str]:
        return set(map(tenant_of, self._port.spaces()))

    def purge_all(self, wait: float, configured: Iterable[str]) -> bool:
        """Whether that is durable."""
        tenants = {DEFAULT_TENANT, *configured, *self.tenants()}
        outcomes = [self.purge(Selector("tenant", name.encode()), wait)[1] for name in tenants]
        return all(outcome.durable for outcome in outcomes)

    def _live_records(self, selector: Selector) -> Iterator[tuple[Segment, Manifest]]:
        if self._cold is None:
            return
        for segment in self._cold.segments.holding(selector):
            with contextlib.suppress(OSError):  # unindexed, and on a tier that is down
                manifest = self._cold.segments.manifest(segment)
                matching = np.array([selector in selectors_of(o) for o in manifest.origins], bool)
                manifest = manifest.select(matching[manifest.rows["origin"]])
                worth = self._port.survey(segment.id, manifest.origins, manifest.row_bytes)
                yield segment, manifest.select(as_worth(worth) != Worth.DEAD)
