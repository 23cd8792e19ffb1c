"""The values of a node's settings, as people write them. Each parser raises ValueError."""

import os
import re
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from ctxmem.addresses import parse_address, parse_rdma_device
from ctxmem.durations import parse_duration
from ctxmem.errors import UsageError
from ctxmem.sizes import format_size, parse_rate, parse_size
from ctxmem.types import fabric

MIN_TIER = 16 << 20
OBJECT_SCHEMES = ("s3", "gs", "az", "abfss", "file")
WILDCARDS = ("0.0.0.0", "::")

Rdma = Literal["auto", "off"] | tuple[tuple[str, int | None, int | None], ...]


class Address(NamedTuple):
    host: str
    port: int


class Drive(NamedTuple):
    directory: Path
    size: int


def as_size(value: object) -> int:
    return parse_size(str(value))


def as_rate(value: object) -> int:
    if not (rate := parse_rate(str(value))):
        raise ValueError("it must be more than 0")
    return rate


def as_size_or_none(value: object) -> int | None:
    return None if value is None else as_size(value)


def as_duration(value: object) -> float | None:
    return None if value is None else parse_duration(str(value))


def as_address(value: object) -> Address:
    try:
        return Address(*parse_address(str(value)))
    except UsageError as error:
        raise ValueError(str(error)) from error


def as_path(value: object) -> Path:
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError(f"{value!r} is not a path")
    # Path.expanduser raises for a user without a home, as in many containers.
    return Path(os.path.expanduser(value))  # noqa: PTH111


def as_tier_size(value: object) -> int:
    if (size := as_size(value)) < MIN_TIER:
        raise ValueError(f"{format_size(size)} is below the minimum of {format_size(MIN_TIER)}")
    return size


def as_drives(value: object) -> tuple[Drive, ...]:
    if not isinstance(value, list | tuple):
        raise ValueError(f'{value!r} is not a list such as ["/mnt/nvme0/ctxmem:1TB"]')
    drives = []
    for text in value:
        directory, _, size = str(text).strip().rpartition(":")
        if not directory:
            raise ValueError(f"{text!r} is not DIR:SIZE, such as /mnt/nvme0/ctxmem:1TB")
        if re.search(r":\s*[\d.]+\s*[A-Za-z]*[,;\s]", directory.rstrip()):
            raise ValueError(f"{text!r} names several drives; give each its own entry or flag")
        drives.append(Drive(as_path(directory.rstrip()).resolve(), as_tier_size(size)))
    if len({drive.directory for drive in drives}) < len(drives):
        raise ValueError("a directory is named twice")
    return tuple(drives)


def as_object_url(value: object) -> str | None:
    if value is None:
        return None
    text = str(value).strip()
    url = urlsplit(text)
    is_file = url.scheme == "file"
    # url.password would miss a secret with a slash in it, which ends the host part early.
    if "?" in text or (not is_file and re.search(r"//.*:.*@", text)):
        raise ValueError("credentials and options belong in the environment, not in the URL")
    if (
        url.scheme not in OBJECT_SCHEMES
        or is_file == bool(url.netloc)
        or (is_file and not re.match("/+[^/]", url.path))
        or "#" in text
    ):
        raise ValueError(
            f"{value!r} is not a URL such as s3://bucket/prefix, gs://, az:// or file:///dir"
        )
    if ":" in url.netloc:
        raise ValueError(
            f"{url.netloc!r} is not a bucket; a server's address goes in AWS_ENDPOINT_URL"
        )
    return text.rstrip("/")


def as_rdma(value: object) -> Rdma:
    if value == "auto":
        return "auto"
    if value == "off":
        return "off"
    if not (isinstance(value, list) and value and all(isinstance(v, str) for v in value)):
        raise ValueError(f'{value!r} is not "auto", "off" or a list such as ["mlx5_0:1"]')
    try:
        return tuple(parse_rdma_device(device) for device in value)
    except UsageError as error:
        raise ValueError(str(error)) from error


def filters_of(rdma: Rdma) -> list[tuple[str, int | None, int | None]]:
    """The devices that native code may use. No filter allows all, and no device is named ""."""
    if isinstance(rdma, str):
        return [] if rdma == "auto" else [("", None, None)]
    return list(rdma)


def as_fabric(value: object) -> fabric.Fabric:
    try:
        return fabric.as_fabric(value)
    except UsageError as error:
        raise ValueError(str(error)) from error


def as_quota(value: object) -> int:
    if not (size := as_size(value)):
        raise ValueError("it must be above 0; leave it out for no limit")
    return size


def as_peer(value: object) -> Address:
    address = as_address(value)
    if address.host in WILDCARDS or not address.port:
        raise ValueError(f"{value!r} is not an address that others can connect to")
    return address


def as_advertised(value: object) -> Address:
    """A port of 0 stands for the one that the node listens on."""
    text = str(value).strip()
    if re.search(r":\d+$", text):
        return as_peer(text)
    return as_peer(f"{text}:1")._replace(port=0)


def as_name(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,62}", value, re.ASCII):
        raise ValueError(f"{value!r} is not a name of up to 63 letters, digits, _, . and -")
    return value


def as_etcd_urls(value: object) -> tuple[str, ...]:
    texts = value if isinstance(value, list | tuple) else [value]
    urls = tuple(url.strip().rstrip("/") for text in texts for url in str(text).split(","))
    for url in urls:
        scheme, _, address = url.partition("://")
        if "@" in url:
            raise ValueError("a URL takes no credentials; give etcd a certificate in [etcd_tls]")
        if scheme not in ("http", "https"):
            raise ValueError(f"{url!r} is not a URL such as https://etcd1:2379")
        as_peer(address)
    return urls


def as_digests(value: object) -> tuple[bytes, ...]:
    texts = [str(text).strip() for text in (value if isinstance(value, list | tuple) else [value])]
    # The message does not quote the value, since it may be the token itself.
    if not all(re.fullmatch("[0-9a-fA-F]{64}", text) for text in texts):
        raise ValueError("it must be the token's SHA-256 in 64 hex digits, or a list of such")
    return tuple(map(bytes.fromhex, texts))
