"""vLLM's cache groups: which kinds can be restored, and where a hit may end."""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vllm.v1 import kv_cache_interface as specs

import ctxmem


class Kind(enum.Enum):
    FULL = "full"  # needs every block of the prefix
    WINDOW = "window"  # needs the last few
    # Needs the state at exactly the hit's end. The node's eviction policy recognizes this name.
    STATE = "recurrent"


# Matched by exact type, since a subclass may keep state outside its pages.
_KINDS = {
    specs.FullAttentionSpec: Kind.FULL,
    specs.MLAAttentionSpec: Kind.FULL,
    specs.SlidingWindowSpec: Kind.WINDOW,
    specs.ChunkedLocalAttentionSpec: Kind.WINDOW,
    specs.MambaSpec: Kind.STATE,
}


def kind_of(group: Any) -> Kind:
    """Returns the group's kind, or raises UsageError if ctxmem cannot restore it."""
    kinds = set()
    for spec in specs.iter_layer_specs(group.kv_cache_spec):
        if type(spec) not in _KINDS or group.host_resident or not group.enable_kv_transfer:
            raise ctxmem.UsageError(f"ctxmem cannot restore a cache of type {type(spec).__name__}")
        if getattr(spec, "non_causal", False):
            raise ctxmem.UsageError("ctxmem cannot reuse a prefix under non-causal attention")
        if getattr(spec, "mamba_cache_mode", "align") != "align":
            raise ctxmem.UsageError(
                "ctxmem needs --enable-prefix-caching and --mamba-cache-mode align for this model"
            )
        kinds.add(_KINDS[type(spec)])
    # A pipeline stage may have no layer of the group.
    return kinds.pop() if kinds else Kind.FULL


@dataclass(frozen=True)
class Group:
    """A cache group as the scheduler sees it."""

    number: int
    kind: Kind
    block_tokens: int
    shards: Sequence[ctxmem.Namespace]
    # Given a position, returns how many leading tokens a request there no longer needs.
    skipped_tokens: Callable[[int], int]

    def needed(self, have: int, end: int) -> range:
        """The blocks that take a request from `have` computed tokens to `end`."""
        start = max(have, self.skipped_tokens(end))
        return range(start // self.block_tokens, -(-end // self.block_tokens))


def known_prefix(
    groups: Sequence[Group], stored: Sequence[NDArray[np.bool_]], have: int, limit: int
) -> int:
    """Returns how many tokens the full-attention groups can restore: a bound on any hit."""
    for group, flags in zip(groups, stored, strict=True):
        blocks = len(flags)
        if group.kind is Kind.FULL:
            start = have // group.block_tokens
            blocks = min(blocks, start + leading(flags[start:]))
        limit = min(limit, blocks * group.block_tokens)
    return limit


def longest_hit(
    groups: Sequence[Group], stored: Sequence[NDArray[np.bool_]], have: int, limit: int
) -> int:
    """The last position up to `limit` at which every group can be restored, or else `have`."""
    step = math.lcm(*(group.block_tokens for group in groups))
    ends = np.arange((have // step + 1) * step, known_prefix(groups, stored, have, limit) + 1, step)
    for group, flags in zip(groups, stored, strict=True):
        ends = ends[flags[ends // group.block_tokens - 1]]
    for end in map(int, ends[::-1]):
        spans = (group.needed(have, end) for group in groups)
        if all(flags[s.start : s.stop].all() for flags, s in zip(stored, spans, strict=True)):
            return end
    return have


def leading(flags: NDArray[np.bool_]) -> int:
    return len(flags) if flags.all() else int(flags.argmin())
