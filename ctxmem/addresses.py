"""Network and RDMA addresses as people type them."""

import re

from ctxmem.errors import UsageError

DEFAULT_ADDRESS = "127.0.0.1:7420"
MAX_ADDRESSES = 256

_ADDRESS = re.compile(r"(?:\[([\w:.%-]+)\]|([\w.-]+)):(\d{1,5})", re.ASCII)
_RDMA_DEVICE = re.compile(r"([\w.-]+)(?::(\d{1,3})(?::(\d{1,3}))?)?", re.ASCII)


def parse_address(text: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(text.strip())
    if match is None or int(match[3]) > 65535:
        raise UsageError(f"{text!r} is not HOST:PORT, such as {DEFAULT_ADDRESS} or [::1]:7420")
    return match[1] or match[2], int(match[3])


def split_addresses(text: str) -> list[str]:
    """The distinct addresses in a comma-separated list."""
    addresses = dict.fromkeys(format_address(*parse_address(one)) for one in text.split(","))
    if len(addresses) > MAX_ADDRESSES:
        raise UsageError(f"a list has at most {MAX_ADDRESSES} addresses, not {len(addresses)}")
    return list(addresses)


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_rdma_device(text: str) -> tuple[str, int | None, int | None]:
    match = _RDMA_DEVICE.fullmatch(text.strip())
    if match is None:
        raise UsageError(f"{text!r} is not DEVICE[:PORT[:GID_INDEX]], such as mlx5_0:1:3")
    port, gid_index = (int(number) if number else None for number in match.groups()[1:])
    return match[1], port, gid_index
