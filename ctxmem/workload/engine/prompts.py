"""Refills a trace's blocks with tokens, so that its lengths and shared prefixes are kept."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ctxmem.workload.traces.trace import Counts, Trace


@dataclass(frozen=True, eq=False)
class Prompts:
    trace: Trace
    length_scale: float
    vocabulary: int
    seed: int

    @cached_property
    def lengths(self) -> Counts:
        return self._scaled(self.trace.input_tokens)

    @cached_property
    def output_lengths(self) -> Counts:
        return self._scaled(self.trace.output_tokens)

    @cached_property
    def reusable(self) -> Counts:
        """How many tokens each prompt shares with an earlier one.

        A prompt's last token never counts, since an engine always computes it.
        """
        shared = np.floor(self.trace.reusable_blocks * self._block_tokens).astype(np.int64)
        return np.asarray(np.minimum(shared, self.lengths - 1))

    def tokens(self, request: int) -> list[int]:
        """Returns the request's prompt.

        A token depends on its position and its block, so shared blocks give equal tokens. A token
        that spans several blocks after scaling belongs to the last of them.
        """
        chain = self.trace.chain(int(self.trace.leaf[request]))
        positions = np.arange(self.lengths[request])
        blocks = np.ceil((positions + 1) / self._block_tokens).astype(np.int64) - 1
        # Tokens after the last whole block are unique to this request.
        owners = np.append(chain, -1 - request)[np.minimum(blocks, len(chain))]
        drawn = _mixed(_mixed(owners + (self.seed << 31)) + positions) >> 1
        low = self.vocabulary // 10  # skip the low ids, where special tokens usually are
        return list((low + drawn % (self.vocabulary - low)).tolist())

    def fingerprint(self) -> str:
        """Returns a hash of the workload's shape, which does not depend on the seed."""
        parts = (
            self.lengths,
            self.output_lengths,
            self.reusable,
            self.trace.time_ms,
            self.trace.lane,
        )
        return hashlib.sha256(np.concatenate(parts).astype("<i8").tobytes()).hexdigest()[:16]

    @property
    def _block_tokens(self) -> float:
        return self.trace.block_tokens * self.length_scale

    def _scaled(self, tokens: Counts) -> Counts:
        return np.asarray(np.maximum(1, np.rint(tokens * self.length_scale)), np.int64)


def _mixed(numbers: Counts) -> Counts:
    """SplitMix64's finaliser."""
    bits = numbers.astype(np.uint64)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (bits ^ (bits >> np.uint64(31))).astype(np.int64)
