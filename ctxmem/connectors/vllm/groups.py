"""vLLM's cache groups: which kinds can be restored, and where a hit may end."""

import enum
from collections.abc import Callable, Mapping, Sequence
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
    specs.SlidingWindowMLASpec: Kind.WINDOW,
    specs.ChunkedLocalAttentionSpec: Kind.WINDOW,
    specs.MambaSpec: Kind.STATE,
}


def stored_groups(kv_cache_config: Any) -> dict[int, Any]:
    """Returns the cache groups that a hit must restore, by their numbers.

    A compressor's ring is empty at a block's boundary, and vLLM computes a window with bounded
    replay again after a hit. Its own prefix cache leaves both out too.
    """

    def is_rebuilt(spec: Any) -> bool:
        known = type(spec) in (specs.CircularBufferSpec, specs.SlidingWindowMLASpec)
        return known and not spec.prefix_cacheable

    def is_stored(group: Any) -> bool:
        layers = list(specs.iter_layer_specs(group.kv_cache_spec))
        return not (layers and all(map(is_rebuilt, layers)))

    return {n: group for n, group in enumerate(kv_cache_config.kv_cache_groups) if is_stored(group)}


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
    hit_tokens: int  # a hit ends at a multiple of this, which is one of `block_tokens` too
    portable: bool = False

    def needed(self, have: int, end: int) -> range:
        """The blocks that take a request from `have` computed tokens to `end`."""
        start = max(have, self.skipped_tokens(end))
        return range(start // self.block_tokens, -(-end // self.block_tokens))

    def useful(self, start: int, stop: int) -> NDArray[np.intp]:
        """Returns the blocks in that range that some hit would need.

        DeepSeek V4 has windows of 8 tokens beside blocks of 256, so most of theirs are left out.
        """
        step = self.hit_tokens // self.block_tokens
        if self.kind is not Kind.WINDOW or step == 1 or start >= stop:
            return np.arange(start, stop)
        ends = np.arange(start // step + 1, -(-stop // step) + 1) * self.hit_tokens
        firsts = np.array([self.needed(0, end).start for end in ends.tolist()])
        blocks = np.arange(start, stop)
        return blocks[blocks >= firsts[blocks // step - start // step]]


Stored = Mapping[int, NDArray[np.bool_]]  # by the group's number, which blocks the node has


def known_prefix(groups: Sequence[Group], stored: Stored, have: int, limit: int) -> int:
    """Returns how many tokens the full-attention groups can restore: a bound on any hit."""
    for group in groups:
        flags = stored[group.number]
        blocks = len(flags)
        if group.kind is Kind.FULL:
            start = have // group.block_tokens
            blocks = min(blocks, start + leading(flags[start:]))
        limit = min(limit, blocks * group.block_tokens)
    return limit


def longest_hit(groups: Sequence[Group], stored: Stored, have: int, limit: int) -> int:
    """The last position up to `limit` at which every group can be restored, or else `have`."""
    step = groups[0].hit_tokens
    ends = np.arange((have // step + 1) * step, known_prefix(groups, stored, have, limit) + 1, step)
    for group in groups:
        ends = ends[stored[group.number][ends // group.block_tokens - 1]]
    for end in map(int, ends[::-1]):
        spans = ((group.number, group.needed(have, end)) for group in groups)
        if all(stored[number][span.start : span.stop].all() for number, span in spans):
            return end
    return have


def leading(flags: NDArray[np.bool_]) -> int:
    return len(flags) if flags.all() else int(flags.argmin())
