"""Whether this host suits a node's settings, or with no settings, an engine."""

import datetime
import errno
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from cryptography import x509

import ctxmem
from ctxmem.node import certificates
from ctxmem.node.config import Config, ConfigError
from ctxmem.node.rdma_checks import check_rdma
from ctxmem.node.values import Drive
from ctxmem.sizes import format_size
from ctxmem.tiers.buffers import ALIGNMENT, Scratch
from ctxmem.types.findings import failed, ok, warning
from ctxmem.v1.control_pb2 import Finding

RENEW_DAYS = 30


def check_host(
    config: Config | None, served: list[x509.Certificate] | None = None
) -> Iterator[Finding]:
    """`served` is a running node's certificate, which may not be the one in its file."""
    yield ok(
        "versions",
        f"ctxmem {ctxmem.__version__}, Python {sys.version.split()[0]}, Linux {platform.release()} "
        f"on {platform.machine()} with {format_size(os.sysconf('SC_PAGE_SIZE'))} pages",
    )
    if config is None:
        yield from check_rdma(None)
        yield check_huge_pages(0)
        return
    if config.rdma == "off" or (config.tls and config.tls.rdma == "off"):
        yield ok("RDMA", "switched off" if config.rdma == "off" else "off, as it would bypass TLS")
    else:
        named = [] if isinstance(config.rdma, str) else [device for device, _, _ in config.rdma]
        yield from check_rdma(config.dram, named)
    yield check_huge_pages(config.dram)
    for drive in config.flash:
        yield from check_drive(drive)
    tables = [table for table in (config.tls, config.etcd_tls) if table]
    for file in dict.fromkeys(f for table in tables for f in (table.cert, table.ca) if f):
        if served and config.tls and file == config.tls.cert:
            yield from _check_served(served, file)
        else:
            yield check_certificates(file)


def check_huge_pages(arena_bytes: int, root: Path = Path("/sys/kernel/mm")) -> Finding:
    pool = root / "hugepages/hugepages-2048kB/nr_hugepages"
    transparent = root / "transparent_hugepage/enabled"
    if arena_bytes and pool.exists() and int(pool.read_text()) << 21 >= arena_bytes:
        return ok("huge pages", f"{format_size(int(pool.read_text()) << 21)} are reserved")
    if transparent.exists() and "[never]" not in transparent.read_text():
        return ok("huge pages", "transparent ones are on")
    return warning(
        "huge pages",
        "none, so copies and RDMA registration are slower",
        "write madvise to /sys/kernel/mm/transparent_hugepage/enabled",
    )


def check_drive(drive: Drive) -> Iterator[Finding]:
    """Uses the nearest parent that exists, since the node's first start makes the directory."""
    place = next(path for path in (drive.directory, *drive.directory.parents) if path.is_dir())
    try:
        with tempfile.TemporaryFile(dir=place) as file:
            fd = os.open(f"/proc/self/fd/{file.fileno()}", os.O_WRONLY | os.O_DIRECT)
            with os.fdopen(fd, "wb", buffering=0) as direct:
                direct.write(Scratch().take(ALIGNMENT).data)
        held = sum(_size(file) for file in drive.directory.glob("*.segment"))
        room = held + shutil.disk_usage(place).free
    except OSError as error:
        if error.errno == errno.EINVAL:
            detail = f"{place} refuses it, so blocks go through the page cache"
            yield warning("direct I/O", detail, "use XFS or ext4 on the drive")
        else:
            detail = f"cannot write in {place}: {error.strerror}"
            yield failed("direct I/O", detail, "mount the drive, and give it to the node's user")
        return
    yield ok("direct I/O", str(drive.directory))
    if room < drive.size:
        yield warning(
            "flash space",
            f"{drive.directory} has room for {format_size(room)} of {format_size(drive.size)}",
            "check that the drive is mounted, or lower its size in the setting flash",
        )


def _size(file: Path) -> int:
    try:
        return file.stat().st_size
    except FileNotFoundError:  # reclaimed meanwhile
        return 0


def check_certificates(file: Path) -> Finding:
    try:
        chain = certificates.read(file)
    except ConfigError as error:
        return failed("certificate", str(error), "name a PEM file that this user can read")
    return _check_dates(chain, str(file))


def _check_served(chain: list[x509.Certificate], file: Path) -> Iterator[Finding]:
    yield _check_dates(chain, f"the certificate being served, from {file},")
    try:
        problem = "" if certificates.read(file) == chain else f"{file} holds another certificate"
    except ConfigError as error:
        problem = str(error)
    if problem:
        remedy = "see the node's log for why it has not taken the file, or its next start may fail"
        yield warning("certificate", f"the node keeps its old one, and {problem}", remedy)


def _check_dates(chain: list[x509.Certificate], file: str) -> Finding:
    now = datetime.datetime.now(datetime.timezone.utc)
    start = max(one.not_valid_before_utc for one in chain)
    end = min(one.not_valid_after_utc for one in chain)
    renew = "renew it; for a cluster from `ctxmem init`, run `ctxmem cluster renew`"
    if now < start:
        detail = f"{file} is valid only from {start:%Y-%m-%d %H:%M} UTC"
        return failed("certificate", detail, "set this host's clock")
    if end < now:
        return failed("certificate", f"{file} expired on {end:%Y-%m-%d}", renew)
    if (end - now).days < RENEW_DAYS:
        return warning("certificate", f"{file} expires on {end:%Y-%m-%d}", renew)
    return ok("certificate", f"{file} is valid until {end:%Y-%m-%d}")
