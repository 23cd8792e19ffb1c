"""Why a namespace never hits, and which replicas of a model share nothing."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ctxmem.doctor.round_trips import MODEL
from ctxmem.types.differences import (
    are_parts_of_one_engine,
    are_rivals,
    contrast,
    differences,
    family_of,
)
from ctxmem.types.findings import ok, warning
from ctxmem.v1 import control_pb2 as pb

# An identity that no engine has asked for in this long is taken to be left over from an upgrade.
IN_USE_SECONDS = 3600


@dataclass
class _Space:
    tenant: str
    identity: pb.Identity
    blocks: int = 0
    asked: int = 0
    found: int = 0
    asked_unix_ms: int = 0

    @property
    def family(self) -> str:
        return family_of(self.identity)

    def differences(self, other: "_Space") -> list[str]:
        tenants = [contrast("tenant", self.tenant, other.tenant)] * (self.tenant != other.tenant)
        return tenants + differences(self.identity, other.identity)


def explain(listed: Iterable[pb.NamespaceUsage]) -> Iterator[pb.Finding]:
    spaces = [space for space in _joined(listed) if space.identity.model != MODEL]
    if not any(space.asked for space in spaces):
        yield ok("hits", "no engine has asked for a block since the nodes started")
    seen = set()
    for space in spaces:
        if space.asked and not space.found:
            finding = _explain_one(space, spaces)
            if finding.detail not in seen:  # once for all of an engine's ranks
                seen.add(finding.detail)
                yield finding
    yield from _split_models(spaces)
    if hitting := sum(space.found > 0 for space in spaces):
        yield ok("hits", f"lookups find blocks in {hitting} namespace(s)")


def _split_models(spaces: list[_Space]) -> Iterator[pb.Finding]:
    """Warns of engines of one model that each hit only their own blocks, which no miss reveals."""
    since_ms, seen = (time.time() - IN_USE_SECONDS) * 1000, set()
    in_use = [space for space in spaces if space.found and space.asked_unix_ms > since_ms]
    for number, space in enumerate(in_use):
        if (space.tenant, space.family) in seen:
            continue
        rivals = [
            space.differences(other)
            for other in in_use[number + 1 :]
            if other.tenant == space.tenant and are_rivals(space.identity, other.identity)
        ]
        if rivals:
            seen.add((space.tenant, space.family))
            rivals.sort(key=len)
            yield warning(
                "identities",
                f"engines of {space.identity.model} do not share blocks with others of that model: "
                + "; ".join(rivals[0]),
                "if they run the same weights, make them agree on that or use portable blocks; "
                "`ctxmem ls` lists each",
            )


def _explain_one(space: _Space, spaces: list[_Space]) -> pb.Finding:
    missed = f"none of {space.asked:,} blocks of {space.identity.model} was found"
    near = [
        space.differences(other)
        for other in spaces
        if other is not space
        and other.blocks
        and other.family == space.family
        and not are_parts_of_one_engine(space.identity, other.identity)
    ]
    if near:
        near.sort(key=len)
        return warning(
            "hits",
            f"{missed}. Another namespace of that model has blocks, but {'; '.join(near[0])}",
            "if the engines should share blocks, make them agree on that",
        )
    if space.blocks:
        return warning(
            "hits",
            f"{missed}, although its namespace holds {space.blocks:,}",
            "no prompt has come twice yet, or prompts differ in their first block or their salt: "
            "look for a timestamp or an id at the start of the system prompt",
        )
    return warning(
        "hits",
        f"{missed}, and its namespace holds none",
        "see ctxmem_put_refused_blocks_total and ctxmem_lookup_missed_blocks_total for a reason, "
        "and check that the engine saves",
    )


def _joined(listed: Iterable[pb.NamespaceUsage]) -> list[_Space]:
    """Several nodes may be asked for one block, but each finds only those that it holds."""
    spaces: dict[tuple[str, bytes], _Space] = {}
    for one in listed:
        name = one.tenant, one.identity.SerializeToString()
        space = spaces.setdefault(name, _Space(one.tenant, one.identity))
        space.blocks += one.blocks
        space.found += one.found_blocks
        space.asked = max(space.asked, one.asked_blocks)
        space.asked_unix_ms = max(space.asked_unix_ms, one.asked_unix_ms)
    return list(spaces.values())
