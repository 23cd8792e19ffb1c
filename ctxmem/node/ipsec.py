"""Whether a NIC on this host is told to encrypt: the kernel's IPsec policies, read by netlink."""

import logging
import os
import socket
import struct
from collections.abc import Iterator

from ctxmem.node.config import ConfigError

# From linux/netlink.h and linux/xfrm.h.
_NETLINK_XFRM, _GET_POLICY, _NEW_POLICY, _DUMP = 6, 0x15, 0x13, 0x301
_ERROR, _DONE = 2, 3
_MESSAGE, _ATTRIBUTE = struct.Struct("=IHHII"), struct.Struct("=HH")
_POLICY = struct.Struct("=160xBB6x")  # xfrm_userpolicy_info: dir, action
_TEMPLATE = struct.Struct("=20xB29xB13x")  # xfrm_user_tmpl: id.proto, optional
_OFFLOAD = struct.Struct("=4xB")  # xfrm_user_offload: flags
_TEMPLATES, _OFFLOAD_DEV, _PACKET_OFFLOAD = 5, 28, 4
_IN, _OUT, _ALLOW = 0, 1, 0

log = logging.getLogger(__name__)


def require_offload() -> None:
    try:
        policies = read_policies()
    except PermissionError:
        return log.warning("tls.rdma: cannot check the IPsec policies without CAP_NET_ADMIN")
    except OSError:
        policies = []  # a kernel without IPsec
    if not is_offloaded(policies):
        raise ConfigError(
            'tls.rdma is "ipsec", but this host has no ESP policy with packet offload in both '
            'directions; add them, or set "external" if a DPU or a switch encrypts'
        )


def is_offloaded(policies: list[bytes]) -> bool:
    """Whether ESP is demanded both ways with packet offload. RoCE bypasses any other policy."""
    directions = set()
    for policy in policies:
        direction, action = _POLICY.unpack_from(policy)
        attributes = dict(_records(policy[_POLICY.size :], _ATTRIBUTE))
        templates = _TEMPLATE.iter_unpack(attributes.get(_TEMPLATES, b""))
        (flags,) = _OFFLOAD.unpack_from(attributes.get(_OFFLOAD_DEV, bytes(_OFFLOAD.size)))
        if action == _ALLOW and (socket.IPPROTO_ESP, 0) in templates and flags & _PACKET_OFFLOAD:
            directions.add(direction)
    return directions >= {_IN, _OUT}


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
