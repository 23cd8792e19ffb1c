"""RDMA ports as this process sees them: their state, GIDs and MTU, and the memory it may lock."""

import ipaddress
import itertools
import resource
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ctxmem import _native
from ctxmem._native import Distance, Fabric
from ctxmem.client.gpu.cuda import PCI_DEVICES
from ctxmem.sizes import format_size
from ctxmem.types.findings import failed, ok, warning
from ctxmem.v1.control_pb2 import Finding

FULL_MTU = 4096
_CAP_IPC_LOCK = 1 << 14
_GPU_VENDORS = (0x10DE, 0x1002)  # NVIDIA and AMD
_GPU_CLASSES = (0x03, 0x12)  # display controllers and accelerators
_DISTANCES = {
    Distance.SWITCH: "on its PCI switch",
    Distance.SWITCHES: "across PCI switches",
    Distance.HOST_BRIDGE: "across its host bridge",
    Distance.NUMA_NODE: "in its NUMA node",
    Distance.SYSTEM: "in another NUMA node or an unknown one",
}


class Gid(NamedTuple):
    device: str
    port: int
    number: int
    fabric: Fabric
    raw: bytes
    mtu: int
    active: bool

    @property
    def address(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
        whole = ipaddress.IPv6Address(self.raw)
        return whole.ipv4_mapped or whole

    @property
    def routable(self) -> bool:
        local = self.address.is_link_local or self.address.is_unspecified
        return self.fabric == Fabric.INFINIBAND or (self.fabric == Fabric.ROCE_V2 and not local)


def check_rdma(arena_bytes: int | None, devices: Sequence[str] = ()) -> Iterator[Finding]:
    """Checks the named devices, or all of them. On an engine's host there is no arena."""
    try:
        gids = [Gid(*row) for row in _native.rdma_paths()]
    except _native.Failure as error:
        yield _without_rdma(str(error))
        return
    yield from check_ports(gids, devices)
    if gids:
        nics = {g.device for g in gids if g.active and (not devices or g.device in devices)}
        yield check_memlock(_lockable_bytes(), arena_bytes, max(1, len(nics)))
    if gids and arena_bytes is None:
        yield from check_gpus(PCI_DEVICES)


def check_gpus(pci_devices: Path) -> Iterator[Finding]:
    """Tells which NICs a client uses for each GPU."""
    for folder in sorted(pci_devices.glob("*")):
        vendor, kind = (int((folder / name).read_text(), 16) for name in ("vendor", "class"))
        if vendor not in _GPU_VENDORS or kind >> 16 not in _GPU_CLASSES:
            continue
        if not (ports := _native.nearest_ports(str(folder), [])):
            continue
        names, distance = ", ".join(f"{name}:{port}" for name, port, _ in ports), ports[0][2]
        detail = f"{folder.name} uses {names}, {_DISTANCES[distance]}"
        if distance is Distance.SYSTEM:
            yield warning(
                "GPU to NIC", detail, "give each NUMA node that has GPUs a NIC of its own"
            )
        else:
            yield ok("GPU to NIC", detail)


def check_ports(gids: Sequence[Gid], devices: Sequence[str] = ()) -> Iterator[Finding]:
    for name in sorted(set(devices) - {gid.device for gid in gids}):
        known = ", ".join(sorted({gid.device for gid in gids})) or "none"
        yield failed("RDMA", f"{name} is absent or has no GID", f"set rdma to one of: {known}")
    if not gids and not devices:
        yield _without_rdma("no device has a GID")
    chosen = sorted(gid for gid in gids if not devices or gid.device in devices)
    ports = {p: list(own) for p, own in itertools.groupby(chosen, lambda g: f"{g.device}:{g.port}")}
    # A spare port beside one that works is no fault, unless it was asked for.
    working = {p: own for p, own in ports.items() if any(g.active and g.routable for g in own)}
    for port, own in (ports if devices or not working else working).items():
        yield from _check_port(port, own)


def _check_port(port: str, gids: list[Gid]) -> Iterator[Finding]:
    if not gids[0].active:
        yield warning(
            "RDMA",
            f"{port} is down",
            "check its cable, and that its interface is up or its subnet manager runs",
        )
        return
    yield ok("RDMA", f"{port} is up")
    if best := next((gid for gid in gids if gid.routable), None):
        kind = "InfiniBand" if best.fabric == Fabric.INFINIBAND else "RoCE v2"
        yield ok("GID", f"{port}:{best.number} is {kind}, {best.address}")
    else:
        yield warning(
            "GID",
            f"{port} has no routable RoCE v2 address",
            "give its interface an IP address; `rdma link` names the interface",
        )
    if gids[0].mtu >= FULL_MTU:
        yield ok("MTU", f"{port} has {gids[0].mtu}")
    else:
        yield warning(
            "MTU",
            f"{port} has {gids[0].mtu}, not {FULL_MTU}",
            "set an MTU of 4200 or more on its interface, and on every switch on the way",
        )


def check_memlock(limit: int | None, arena_bytes: int | None, nics: int = 1) -> Finding:
    """Each NIC's registration of the arena counts against the limit again."""
    if limit is None:
        return ok("memlock", "unlimited")
    if arena_bytes is not None and limit >= (nics + 1) * arena_bytes:
        return ok("memlock", format_size(limit))
    verdict = failed if arena_bytes is not None and limit < nics * arena_bytes else warning
    times = f", once for each of the {nics} NICs" if nics > 1 else ""
    return verdict(
        "memlock",
        f"{format_size(limit)}, and RDMA locks all the memory that it reaches{times}",
        "set LimitMEMLOCK=infinity in the unit, `ulimit -l unlimited` in a shell, "
        "or `--ulimit memlock=-1` for a container",
    )


def _lockable_bytes() -> int | None:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    exempt = int(status["CapEff"], 16) & _CAP_IPC_LOCK
    return None if exempt or limit == resource.RLIM_INFINITY else limit


def _without_rdma(cause: str) -> Finding:
    if any(Path("/sys/class/infiniband").glob("*")):
        remedy = (
            "the kernel has a device: install libibverbs1 and ibverbs-providers, load ib_uverbs, "
            "and give this process /dev/infiniband"
        )
    else:
        remedy = 'load its driver, such as mlx5_ib; a node with no RDMA NIC can set rdma = "off"'
    return warning("RDMA", f"other hosts are reached by TCP: {cause}", remedy)
