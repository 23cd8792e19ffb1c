"""What a model's layers keep on one tensor-parallel rank."""

import enum
from dataclasses import dataclass

from ctxmem.errors import UsageError

VALUE_BYTES = {"float32": 4, "fp32": 4, "bfloat16": 2, "bf16": 2, "float16": 2, "fp16": 2}
KV_DTYPES = VALUE_BYTES | {"fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1, "int8": 1}
DEFAULT_BLOCK_TOKENS = 16


class Kind(enum.Enum):
    FULL = enum.auto()
    WINDOW = enum.auto()
    STATE = enum.auto()


@dataclass(frozen=True)
class Cache:
    kind: Kind
    size: float  # in bytes: a token's, or a recurrent layer's whole state
    copies: int = 1  # how many ranks hold the same bytes
    stored_once: bool = False  # vLLM tells the connector of the copies only for some latents
    is_indexer: bool = False


@dataclass(frozen=True)
class Caches:
    description: str
    layers: list[Cache]
    window_tokens: int
    kv_dtype: str
    block_tokens: int
    blocks: int  # how many of ctxmem's blocks those tokens of one rank become


def heads_of_a_rank(heads: int, tp: int, what: str) -> int:
    """With more ranks than heads, each rank has a copy of one."""
    if heads % tp and tp % heads:
        raise UsageError(f"--tp {tp} does not suit the model's {heads} {what}")
    return max(heads // tp, 1)
