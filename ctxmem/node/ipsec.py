"""Which NICs on this host are told to encrypt: the kernel's IPsec policies, read by netlink.

`python -m ctxmem.node.ipsec DEVICE...` fails unless all of those are. The systemd unit runs that
with the privilege that the node itself lacks.
"""

import contextlib
import logging
import os
import socket
import struct
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ctxmem.node.config import Config, ConfigError
from ctxmem.node.values import Rdma

# Names the devices that were checked just before the node started.
CHECKED_DEVICES = "CTXMEM_IPSEC_DEVICES"
RDMA_DEVICES = Path("/sys/class/infiniband")

# From linux/netlink.h and linux/xfrm.h.
_NETLINK_XFRM, _GET_POLICY, _NEW_POLICY, _DUMP = 6, 0x15, 0x13, 0x301
_ERROR, _DONE = 2, 3
_MESSAGE, _ATTRIBUTE = struct.Struct("=IHHII"), struct.Struct("=HH")
_POLICY = struct.Struct("=160xBB6x")  # xfrm_userpolicy_info: dir, action
_TEMPLATE = struct.Struct("=20xB29xB13x")  # xfrm_user_tmpl: id.proto, optional
_OFFLOAD = struct.Struct("=iB")  # xfrm_user_offload: ifindex, flags
_TEMPLATES, _OFFLOAD_DEV, _PACKET_OFFLOAD = 5, 28, 4
_IN, _OUT, _ALLOW = 0, 1, 0

log = logging.getLogger(__name__)


def allowed_rdma(config: Config) -> Rdma:
    """The `rdma` setting, less the devices that would bypass the node's TLS in the clear."""
    if config.rdma == "off" or not config.tls or config.tls.rdma == "external":
        return config.rdma
    if config.tls.rdma == "off":
        log.info("RDMA is off, since it would bypass TLS; see tls.rdma")
        return "off"
    try:
        protected = protected_devices()
    except PermissionError:
        if (vouched := os.environ.get(CHECKED_DEVICES)) is None:
            log.warning(
                "RDMA is off, since the IPsec policies cannot be read without CAP_NET_ADMIN; "
                "deploy/install has systemd check them before each start"
            )
            return "off"
        protected = vouched.split()
    named = protected if isinstance(config.rdma, str) else [name for name, _, _ in config.rdma]
    require(named, protected)
    return tuple((name, None, None) for name in named) if config.rdma == "auto" else config.rdma


def require(named: Sequence[str], protected: Sequence[str]) -> None:
    unprotected = [name for name in named if name not in protected]
    if unprotected or not named:
        where = ", ".join(unprotected) or "this host"
        raise ConfigError(
            f'tls.rdma is "ipsec", but {where} has no ESP policy with packet offload in both '
            'directions; add them, or set "external" if a DPU or a switch encrypts'
        )


def protected_devices() -> list[str]:
    """The RDMA devices all of whose interfaces must encrypt. Raises PermissionError."""
    try:
        offloading = offloading_interfaces(read_policies())
    except PermissionError:
        raise
    except OSError:
        return []  # a kernel without IPsec
    protected = []
    for device in sorted(RDMA_DEVICES.glob("*")):
        interfaces = set()
        for gid in device.glob("ports/*/gid_attrs/ndevs/*"):
            with contextlib.suppress(OSError):  # An unused GID has no interface.
                interfaces.add(socket.if_nametoindex(gid.read_text().strip()))
        if interfaces and interfaces <= offloading:
            protected.append(device.name)
    return protected


def offloading_interfaces(policies: list[bytes]) -> set[int]:
    """Those that demand ESP both ways with packet offload. RoCE bypasses any other policy."""
    directions: dict[int, set[int]] = {}
    for policy in policies:
        direction, action = _POLICY.unpack_from(policy)
        attributes = dict(_records(policy[_POLICY.size :], _ATTRIBUTE))
        templates = _TEMPLATE.iter_unpack(attributes.get(_TEMPLATES, b""))
        interface, flags = _OFFLOAD.unpack_from(attributes.get(_OFFLOAD_DEV, bytes(_OFFLOAD.size)))
        if action == _ALLOW and (socket.IPPROTO_ESP, 0) in templates and flags & _PACKET_OFFLOAD:
            directions.setdefault(interface, set()).add(direction)
    return {interface for interface, seen in directions.items() if seen >= {_IN, _OUT}}


def read_policies() -> list[bytes]:
    """Raises PermissionError without CAP_NET_ADMIN, and another OSError without IPsec."""
    policies = []
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_XFRM) as kernel:
        kernel.send(_MESSAGE.pack(_MESSAGE.size, _GET_POLICY, _DUMP, 1, 0))
        while True:
            for kind, body in _records(kernel.recv(1 << 16), _MESSAGE):
                if kind == _NEW_POLICY:
                    policies.append(body)
                elif kind in (_ERROR, _DONE):
                    if code := -struct.unpack_from("=i", body)[0]:
                        raise OSError(code, os.strerror(code))
                    return policies


def _records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Both messages and attributes start with a length and a type, and are padded to 4 bytes."""
    while len(data) >= header.size:
        length, kind = header.unpack_from(data)[:2]
        yield kind, data[header.size : length]
        data = data[(max(length, header.size) + 3) // 4 * 4 :]


if __name__ == "__main__":
    try:
        require(sys.argv[1:], protected_devices())
    except (ConfigError, PermissionError) as error:
        sys.exit(f"ctxmem: {error}")
