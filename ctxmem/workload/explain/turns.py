from dataclasses import dataclass


@dataclass(frozen=True)
class Explained:
    """`reason` is one word for programs, and `why` a phrase for people."""

    seconds: float
    blocks: int
    hit_blocks: int
    reason: str
    why: str


def growth(hit: int, blocks: int, first: bool) -> tuple[str, str]:
    """Returns `reason` and `why` for a turn that missed nothing but new text."""
    if hit == blocks:
        return "hit", ""
    return "new", "the first turn" if first else "new text"


def divergence(block: int, block_tokens: int, previous_blocks: int) -> tuple[str, str]:
    tokens = f"tokens {block * block_tokens:,} to {(block + 1) * block_tokens - 1:,}"
    return "diverged", f"the prompt diverged at block {block:,} of {previous_blocks:,} ({tokens})"
