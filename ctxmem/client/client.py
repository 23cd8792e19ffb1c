"""Connecting, and the memory that transfers use."""

import os
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ctxmem import _native
from ctxmem.addresses import DEFAULT_ADDRESS, parse_address, parse_rdma_device
from ctxmem.client import cuda
from ctxmem.client.arguments import as_count, as_deadline, as_seconds, as_text
from ctxmem.client.connection import Connection, log
from ctxmem.client.identity import Identity
from ctxmem.client.memory import Allocation, Registration, as_contiguous
from ctxmem.client.namespace import Namespace
from ctxmem.client.session import Session
from ctxmem.errors import ConnectError, Error, UsageError

Buffer = TypeVar("Buffer")

_TRANSPORTS = ("auto", "shm", "rdma", "tcp")  # in the order of the native enum


def connect(
    address: str = DEFAULT_ADDRESS,
    transport: str = "auto",
    token: str | None = None,
    tls: None = None,
    timeout: float = 2.0,
    required: bool = True,
    *,
    rdma_devices: Sequence[str] = (),
) -> "Client":
    """Connects to a node, or to the first that answers in a comma-separated list.

    `timeout` bounds the time without progress. Unless `required`, an absent node is no error:
    calls miss until it appears.
    """
    if transport not in _TRANSPORTS:
        raise UsageError(f"transport must be one of {', '.join(_TRANSPORTS)}, not {transport!r}")
    if tls:
        raise UsageError("this release has no TLS")
    as_text(address, "address", 65536)
    as_text(token or "", "token")
    if isinstance(rdma_devices, str):
        rdma_devices = rdma_devices.split(",")
    native = _native.Client(
        [parse_address(one) for one in address.split(",")],
        _TRANSPORTS.index(transport),
        token or "",
        as_seconds(timeout, "timeout"),
        [parse_rdma_device(device) for device in rdma_devices],
    )
    connection = Connection(native)
    if failure := native.first_outcome().decode(errors="replace"):
        if required:
            connection.close()
            raise ConnectError(f"cannot connect to {failure}")
        log.warning("cannot connect to %s; calls miss until a node answers", failure)
    connection.relay_log()
    return Client(connection)


class Client:
    """Made by `connect`. Thread-safe, and usable in a forked child."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._registered: dict[tuple[int, int], Registration] = {}

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def transport(self) -> str | None:
        """`shm`, `rdma` or `tcp`; None until a node has answered."""
        number = self._connection.native.transport()
        return _TRANSPORTS[number] if number else None

    def namespace(
        self,
        model: str,
        dtype: str,
        block_tokens: int,
        block_bytes: int,
        layout: str = "",
        shard: str = "",
        group: str = "",
    ) -> Namespace:
        """Clients share blocks only if they agree on every argument."""
        identity = Identity(model, dtype, block_tokens, block_bytes, layout, shard, group)
        return Namespace(self._connection, identity)

    def session(self, name: str) -> Session:
        return Session(self._connection, name)

    def alloc(self, size: int) -> NDArray[np.uint8]:
        """Zeroed memory that the node reaches without a copy."""
        native = self._connection.native
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        try:
            allocation = Allocation(as_count(size, "size", 0, installed))
        except _native.Failure as error:
            raise Error(str(error)) from None
        native.introduce(allocation.memory)
        return np.asarray(allocation)

    def register(self, buffer: Buffer) -> Buffer:
        """Lets RDMA reach the caller's memory without a copy, and holds it until `unregister`."""
        if cuda.gpu_of(buffer):
            self._connection.gpu.register(buffer)
            return buffer
        native, array = self._connection.native, as_contiguous(buffer)
        name = array.ctypes.data, array.nbytes
        if name not in self._registered:
            registration = self._registered[name] = Registration(array)
            native.introduce(registration.memory)
        return buffer

    def unregister(self, buffer: Any) -> None:
        """No call may be using the buffer."""
        if cuda.gpu_of(buffer):
            return self._connection.gpu.unregister(buffer)
        array = as_contiguous(buffer)
        if self._registered.pop((array.ctypes.data, array.nbytes), None) is None:
            raise UsageError("that buffer is not registered")

    def gpu_path(self, tensor: Any) -> str:
        """How blocks reach that CUDA tensor now: `dma-buf`, `peermem` or `staged`."""
        if not cuda.gpu_of(tensor):
            raise UsageError("that is not a CUDA tensor")
        return self._connection.gpu.path([tensor])

    def flush(self, *, deadline: float | None = None) -> bool:
        """True once this client's finished puts are synced on the first persistent tier."""
        synced = self._connection.native.flush(as_deadline(deadline))
        self._connection.relay_log()
        return synced

    def counters(self) -> dict[str, int]:
        """`staged_bytes` that took an extra copy, and the process's RDMA `registrations`."""
        return self._connection.native.counters()

    def close(self) -> None:
        """Cancels submitted calls. Buffers from `alloc` stay valid."""
        self._connection.close()
        self._registered.clear()
