"""Connecting, and the memory that transfers use."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ctxmem import _native
from ctxmem.addresses import DEFAULT_ADDRESS, parse_address, parse_rdma_device, split_addresses
from ctxmem.client.connection import Connection, log
from ctxmem.client.gpu.cuda import gpu_of
from ctxmem.client.memory import Allocation, Registration, as_contiguous
from ctxmem.client.namespace import Namespace
from ctxmem.client.ports import wrong_port
from ctxmem.client.prefixes import Prefix, PrefixFinder
from ctxmem.client.session import Session
from ctxmem.credentials import Credentials, PathLike, Tls
from ctxmem.errors import ConnectError, Error, UsageError
from ctxmem.types.arguments import as_count, as_deadline, as_seconds, as_text
from ctxmem.types.fabric import as_fabric
from ctxmem.types.identity import Identity

Buffer = TypeVar("Buffer")

MAX_REPLICAS = 2

TRANSPORTS = {transport.name.lower(): transport for transport in _native.Transport}


_READ_AHEAD_BYTES = 512 << 20


def connect(
    address: str = DEFAULT_ADDRESS,
    transport: str = "auto",
    token: str | None = None,
    tls: Tls | PathLike | bool | None = None,
    timeout: float = 2.0,
    required: bool = True,
    *,
    rdma_devices: Sequence[str] = (),
    replicas: int = 1,
    read_ahead_bytes: int = _READ_AHEAD_BYTES,
    packed: bool = False,
    fabric: Mapping[str, int | bool] | None = None,
) -> "Client":
    """Connects to the nodes of a comma-separated list, and to the others in their cluster.

    `timeout` bounds the time without progress. Unless `required`, it is no error that no node
    answers: calls miss until one does. `token` and `tls` default to the CTXMEM_TOKEN* and
    CTXMEM_TLS_* variables. `replicas` and `packed` are the defaults of the client's namespaces.
    `read_ahead_bytes` bounds the memory for the later spans of blocks that a node cannot keep.
    `fabric` holds the RDMA options in which this client differs from the nodes.
    """
    if not isinstance(transport, str) or transport not in TRANSPORTS:
        raise UsageError(f"transport must be one of {', '.join(TRANSPORTS)}, not {transport!r}")
    as_count(replicas, "replicas", 1, MAX_REPLICAS)
    read_ahead_bytes = as_count(read_ahead_bytes, "read_ahead_bytes", 0, 1 << 48)
    if isinstance(rdma_devices, str):
        rdma_devices = rdma_devices.split(",")
    credentials = Credentials.of(token, tls)
    return open_client(
        address,
        transport,
        credentials,
        timeout,
        required,
        rdma_devices,
        replicas,
        read_ahead_bytes=read_ahead_bytes,
        packed=_as_flag(packed),
        fabric=fabric,
    )


def _as_flag(packed: object) -> bool:
    if not isinstance(packed, bool):
        raise UsageError(f"packed must be True or False, not {packed!r}")
    return packed


def open_client(
    address: str,
    transport: str,
    credentials: Credentials,
    timeout: float,
    required: bool = True,
    rdma_devices: Sequence[str] = (),
    replicas: int = 1,
    follow: bool = True,
    diagnostic: bool = False,
    read_ahead_bytes: int = _READ_AHEAD_BYTES,
    may_be_denied: bool = False,
    packed: bool = False,
    fabric: Mapping[str, int | bool] | None = None,
) -> "Client":
    """Without `follow`, the client leaves the other members of the cluster alone.

    A `diagnostic` client may use the few connections that a full node keeps for operators. With
    `may_be_denied`, a node that refuses the credentials counts as one that does not answer.
    """
    as_text(address, "address", 65536)
    endpoints = [parse_address(one) for one in split_addresses(address)]
    try:
        native = _native.Client(
            endpoints,
            transport=TRANSPORTS[transport],
            token=credentials.token,
            tls=credentials.native_tls(),
            timeout=as_seconds(timeout, "timeout"),
            rdma_devices=[parse_rdma_device(device) for device in rdma_devices],
            follow=follow,
            diagnostic=diagnostic,
            read_ahead_bytes=read_ahead_bytes,
            fabric=as_fabric(fabric),
        )
    except _native.Failure as error:
        raise ConnectError(f"cannot start the client's threads: {error}") from None
    connection = Connection(native)
    if failure := native.first_failure():
        reason, denied = failure[0].decode(errors="replace"), failure[1]
        if len(endpoints) == 1 and (mix_up := wrong_port(*endpoints[0], credentials.tls, reason)):
            reason += f"; {mix_up}"
        if required or (denied and not may_be_denied):
            connection.close()
            raise ConnectError(f"cannot connect to {reason}")
        level = logging.ERROR if denied else logging.WARNING
        log.log(level, "cannot connect to %s; calls miss until a node answers", reason)
    connection.relay_log()
    return Client(connection, replicas, packed)


class Client:
    """Made by `connect`. Thread-safe, and usable in a forked child."""

    def __init__(self, connection: Connection, replicas: int, packed: bool = False) -> None:
        self._connection, self._replicas, self._packed = connection, replicas, packed
        self._registered: dict[tuple[int, int], Registration] = {}
        self._prefixes = PrefixFinder(
            lambda *question: connection.native.list_spaces(*question),
            lambda *question: connection.native.find_prefix(*question),
        )

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def transport(self) -> str | None:
        """`shm`, `rdma` or `tcp`; None until a node has answered.

        Where nodes differ, it is `tcp` if any is reached so, and else `shm`.
        """
        transport = self._connection.native.transport()
        return None if transport is _native.Transport.AUTO else transport.name.lower()

    @property
    def nodes(self) -> list[str]:
        """The addresses of the nodes that it is connected to now."""
        return sorted(name.decode(errors="replace") for name in self._connection.native.nodes())

    def namespace(
        self,
        model: str,
        dtype: str,
        block_tokens: int,
        block_bytes: int,
        layout: str = "",
        shard: str = "",
        group: str = "",
        *,
        replicas: int | None = None,
        packed: bool | None = None,
    ) -> Namespace:
        """Clients share blocks only if they agree on every argument but `replicas`.

        That is how many nodes keep what this one puts: 1 or 2. The blocks of a `packed` namespace
        are compressed by the client that puts them, and stay so until a client gets them.
        """
        identity = Identity(model, dtype, block_tokens, block_bytes, layout, shard, group)
        wanted = self._replicas if replicas is None else replicas
        return Namespace(
            self._connection,
            identity,
            as_count(wanted, "replicas", 1, MAX_REPLICAS),
            self._packed if packed is None else _as_flag(packed),
        )

    def find_prefix(
        self,
        model: str,
        token_ids: ArrayLike | None = None,
        *,
        keys: ArrayLike | None = None,
        salt: str = "",
        prefetch: bool = False,
        deadline: float | None = None,
    ) -> Prefix:
        """For routers: how much of a prompt is stored, and on which nodes and tiers.

        `model` may lack its organisation and its revision. The call is no use of the blocks, and no
        node logs it. With `prefetch`, the nodes start loading the prefix into DRAM.
        """
        prefix = self._prefixes.find(
            model, token_ids, keys, salt, bool(prefetch), as_deadline(deadline)
        )
        self._connection.relay_log()
        return prefix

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
        native.announce(allocation.memory)
        return np.asarray(allocation)

    def register(self, buffer: Buffer) -> Buffer:
        """Lets RDMA reach the caller's memory without a copy, and holds it until `unregister`."""
        if gpu_of(buffer) is not None:
            self._connection.gpu.register(buffer)
            return buffer
        native, array = self._connection.native, as_contiguous(buffer)
        name = array.ctypes.data, array.nbytes
        if name not in self._registered:
            registration = self._registered[name] = Registration(array)
            native.announce(registration.memory)
        return buffer

    def unregister(self, buffer: Any) -> None:
        """No call may be using the buffer."""
        if gpu_of(buffer) is not None:
            return self._connection.gpu.unregister(buffer)
        array = as_contiguous(buffer)
        if self._registered.pop((array.ctypes.data, array.nbytes), None) is None:
            raise UsageError("that buffer is not registered")

    def gpu_path(self, tensor: Any) -> str:
        """How blocks reach that CUDA tensor now: `dma-buf`, `peermem`, `mapped` or `staged`."""
        if gpu_of(tensor) is None:
            raise UsageError("that is not a CUDA tensor")
        return self._connection.gpu.path(tensor)

    def flush(self, *, deadline: float | None = None) -> bool:
        """True once this client's finished puts are synced on the first persistent tier."""
        synced = self._connection.native.flush(as_deadline(deadline))
        self._connection.relay_log()
        return synced

    def counters(self) -> dict[str, int]:
        """Totals that show which way the bytes went.

        `mapped_bytes` were copied straight from a node's DRAM, and `staged_bytes` took an extra
        copy. `registrations` counts the RDMA registrations of the whole process, and `gpu_errors`
        the CUDA errors that have made blocks miss.
        """
        return self._connection.native.counters()

    def close(self) -> None:
        """Cancels submitted calls. Buffers from `alloc` stay valid."""
        self._connection.close()
        self._registered.clear()
