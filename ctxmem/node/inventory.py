"""What the node holds, across its tiers: listing, locating and purging."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ctxmem import _native
from ctxmem.index.manifest import Manifest, Origin
from ctxmem.index.selectors import FIELDS, Selector, identity_of, selectors_of
from ctxmem.node.recovery import Recovery
from ctxmem.tiers.cold import ColdTiers
from ctxmem.tiers.counters import Counters
from ctxmem.tiers.purge import Outcome
from ctxmem.tiers.segment import Segment
from ctxmem.tiers.worth import Worth, as_worth
from ctxmem.types.arguments import Keys
from ctxmem.types.identity import DEFAULT_TENANT, tenant_of, tenant_suffix

LOAD_WAIT_SECONDS = 600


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
        recovery: Recovery | None,
        counters: Counters,
        peer: str,
        moving: threading.Lock,
    ) -> None:
        """`peer` is the node that it demotes to. `moving` is held while blocks leave the node."""
        self._store, self._port, self._cold, self._tier_counters = store, port, cold, counters
        self._recovery, self._peer, self._moving = recovery, peer, moving

    def is_empty(self) -> bool:
        """A node with a drive that is out of reach is not empty, since that may hold blocks."""
        cold = self._cold
        if cold and (len(cold.segments) or not all(volume.readable for volume in cold.volumes)):
            return False
        return not self._store.counters()["blocks"]

    def is_loading(self) -> bool:
        return self._cold is not None and self._cold.loading

    def groups(
        self, selectors: list[Selector], after: tuple[int, int], most: int
    ) -> tuple[list[_native.Group], int]:
        """Returns a page of the groups that match every selector, and the count on all pages."""
        return self._store.list_groups(self._filter(selectors), after, most)

    def namespaces(self) -> dict[bytes, _native.BlockTotals]:
        return {space: totals for space, totals in self._port.spaces().items() if totals.blocks}

    def _filter(self, selectors: list[Selector]) -> _native.BlockFilter:
        values = {name: {s.value for s in selectors if s.field == name} for name in FIELDS}
        values["tenant"] |= {s.tenant.encode() for s in selectors if s.tenant}
        if any(len(wanted) > 1 for wanted in values.values()):
            return _native.BlockFilter(None, None, [], None)  # no block has two of one field
        one = {name: next(iter(wanted), None) for name, wanted in values.items()}
        spaces = None
        if model := one["model"]:
            spaces = [s for s in self._port.spaces() if identity_of(s).model.encode() == model]
        tenant = tenant_suffix(one["tenant"].decode()) if one["tenant"] else None
        return _native.BlockFilter(one["session"], one["salt"], spaces, tenant)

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
        """Counts the matching blocks on each volume."""
        held = self._store.totals(self._filter([selector]))
        places = Counter(
            {Place("dram"): held.dram_blocks, Place("peer", self._peer): held.peer_blocks}
        )
        for segment, live in self._live_records(selector):
            places[Place(segment.volume.kind, segment.volume.tier.name)] += len(live)
        return +places

    def purge(self, selector: Selector, wait: float) -> tuple[int, Outcome]:
        """Returns how many blocks it hid, and how far the tiers have got with erasing them."""
        give_up, hidden = time.monotonic() + wait, []

        def hide() -> None:
            hidden.append(self._port.purge(self._filter([selector])))
            if self._recovery and self._cold:
                self._recovery.note_tombstones(self._cold.segments.tombstones)

        hide()
        self._unpin(selector)
        # Wait for blocks that are being sent to another node, so that a second round finds them.
        with self._moving:
            pass
        outcome = self._cold.purger.purge(selector, hide, wait) if self._cold else Outcome(True, [])
        # A tier that hangs may keep blocks pinned, and the purge has failed in any case.
        if not self._port.finish_erasure(
            0 if outcome.failures else max(0, give_up - time.monotonic())
        ):
            outcome.failures.append("dram: still erasing")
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
        """Purges every tenant. Returns whether no restart can bring the blocks back."""
        if self._cold:  # a tenant that is no longer configured is known only by its blocks
            self._cold.wait_until_loaded(LOAD_WAIT_SECONDS)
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
