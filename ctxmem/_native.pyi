"""The types of native/bindings. Private to ctxmem."""

import builtins
import enum
from typing import overload

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Buffer

OLDEST_VERSION: int
NEWEST_VERSION: int

_Keys = NDArray[np.uint8]
_Wishes = list[tuple[str, int | None, int | None]]
_Log = list[tuple[int, bytes]]

class Failure(Exception): ...

class Welcome:
    version: int
    control_port: int
    metrics_port: int

def greet(host: str, port: int, timeout: float, /) -> Welcome: ...

class Memory:
    @overload
    def __init__(self, size: int, /) -> None: ...
    @overload
    def __init__(self, address: int, size: int, /) -> None: ...
    address: int

class Call:
    def wait(self, timeout: float | None, /) -> bool: ...
    def cancel(self) -> None: ...
    def statuses(self) -> bytearray: ...
    def sizes(self) -> bytearray: ...

class Client:
    def __init__(
        self,
        endpoints: list[tuple[str, int]],
        transport: int,
        token: str,
        timeout: float,
        wishes: _Wishes,
        /,
    ) -> None: ...
    def first_outcome(self) -> bytes: ...
    def transport(self) -> int: ...
    def introduce(self, memory: Memory, /) -> None: ...
    def lookup(
        self, space: bytes, keys: _Keys, prefix_only: bool, deadline: float | None, wait: bool, /
    ) -> Call: ...
    def get(
        self,
        space: bytes,
        block_bytes: int,
        keys: _Keys,
        owner: object,
        parts: NDArray[np.int64],
        pages: NDArray[np.int64] | None,
        deadline: float | None,
        wait: bool,
        /,
    ) -> Call: ...
    def put(
        self,
        space: bytes,
        block_bytes: int,
        keys: _Keys,
        owner: object,
        parts: NDArray[np.int64],
        pages: NDArray[np.int64] | None,
        sizes: NDArray[np.uint32] | None,
        chain: bool,
        parent: _Keys | None,
        session: bytes,
        salt: bytes,
        ttl: float,
        deadline: float | None,
        wait: bool,
        /,
    ) -> Call: ...
    def flush(self, deadline: float | None, /) -> bool: ...
    def counters(self) -> dict[str, int]: ...
    def take_log(self) -> _Log: ...
    def close(self) -> None: ...

class FloatFormat(enum.Enum):
    BF16 = 11
    FP16 = 14

_Buffer = Buffer | NDArray[np.generic]

def codec_kernels() -> list[str]: ...
def encode(
    format: FloatFormat, source: _Buffer, out: _Buffer, /, kernel: str | None = None
) -> int | None: ...
def decode(
    format: FloatFormat, source: _Buffer, out: _Buffer, /, kernel: str | None = None
) -> bool: ...

class Group:
    space: builtins.bytes
    session: builtins.bytes
    blocks: int
    bytes: int

class Store:
    def __init__(self, capacity: int, max_blocks: int) -> None: ...
    def lookup(self, space: bytes, keys: _Keys, /) -> int: ...
    def sweep(self) -> None: ...
    def groups(self) -> list[Group]: ...
    def counters(self) -> dict[str, int]: ...

class Server:
    def __init__(
        self, store: Store, host: str, port: int, max_connections: int, stall_timeout: float, /
    ) -> None: ...
    port: int
    def enable_rdma(self, wishes: _Wishes, /) -> str: ...
    def start(self, control_port: int, metrics_port: int, /) -> None: ...
    def stop(self) -> None: ...
    def counters(self) -> dict[str, int]: ...
    def take_log(self) -> _Log: ...
