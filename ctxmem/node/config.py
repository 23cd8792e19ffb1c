"""A node's settings, from a TOML file and from flags."""

import difflib
import ipaddress
import os
import re
import sys
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import unquote, urlsplit

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails
from typing_extensions import Self

from ctxmem.addresses import DEFAULT_ADDRESS
from ctxmem.errors import Error, UsageError
from ctxmem.files import read_small
from ctxmem.node import machine, systemd, values
from ctxmem.node.values import Address, Drive, Rdma
from ctxmem.sizes import format_size
from ctxmem.types.capacity import MAX_BLOCKS
from ctxmem.types.fabric import Fabric
from ctxmem.types.identity import DEFAULT_TENANT

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MIN_DRAM = 1 << 20
MAX_TENANTS = 1024
MAX_NESTING, MAX_DOTS, MAX_TEXT = 8, 256, 4096
# A systemd credential of one of these names takes the place of that setting.
CREDENTIALS = ("key_file", "tls.key", "etcd_tls.key", "peers.token_file")

_ANY_MACHINE = "any machine"


class ConfigError(Error):
    """A setting is wrong, or cannot be had on this machine."""


def _default_state() -> str:
    return f"{os.environ.get('XDG_STATE_HOME') or '~/.local/state'}/ctxmem"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


Size = Annotated[int, PlainValidator(values.as_size)]
Port = Annotated[int, Field(ge=0, le=65535)]
File = Annotated[Path, PlainValidator(values.as_path)]
Name = Annotated[str, PlainValidator(values.as_name)]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", validate_default=True)


class Secret(_Table):
    token_file: File | None = None
    token_sha256: Annotated[tuple[bytes, ...], PlainValidator(values.as_digests)] = ()

    @model_validator(mode="after")
    def _has_a_token(self) -> Self:
        if not (self.token_file or self.token_sha256):
            raise ValueError("it needs a token_file or a token_sha256")
        return self


class Tenant(Secret):
    quota: Annotated[int, PlainValidator(values.as_quota)] | None = None
    ttl: Annotated[float | None, PlainValidator(values.as_duration)] = None
    max_connections: int | None = Field(default=None, ge=1)


class TlsFiles(_Table):
    ca: File | None = None
    cert: File | None = None
    key: File | None = None


class TlsSettings(_Table):
    cert: File
    key: File
    ca: File | None = None
    mutual: bool = False
    server_name: str | None = None
    rdma: Literal["off", "ipsec", "external"] = "off"


class Config(_Table):
    """docs/configuration.md describes each setting."""

    insecure: bool = False
    listen: Annotated[Address, PlainValidator(values.as_address), Field(default=DEFAULT_ADDRESS)]
    dram: Annotated[Size, Field(default="1GiB")]
    dram_file: File | None = None
    state: Annotated[Path, PlainValidator(values.as_path), Field(default_factory=_default_state)]
    control_port: Port | None = None
    metrics_port: Port | None = None
    rdma: Annotated[Rdma, PlainValidator(values.as_rdma)] = "auto"
    fabric: Annotated[Fabric, PlainValidator(values.as_fabric)] = Fabric()
    max_connections: int = Field(default=4096, ge=1, le=2**20)
    max_blocks: int | None = Field(default=None, ge=1, le=MAX_BLOCKS)
    stall_timeout: float = Field(default=10, ge=0.01, le=86400, allow_inf_nan=False)
    flash: Annotated[tuple[Drive, ...], PlainValidator(values.as_drives)] = ()
    object: Annotated[str | None, PlainValidator(values.as_object_url)] = None
    object_size: Annotated[int, PlainValidator(values.as_tier_size), Field(default="1TiB")]
    dwpd: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    compression: Literal["auto", "none", "lz4", "zstd"] = "auto"
    encryption: bool = True
    key_file: File | None = None
    prefetch: bool = True
    drain_timeout: float = Field(default=20, ge=0, le=86400, allow_inf_nan=False)
    policy: Literal["adaptive", "lru"] = "adaptive"
    ttl: Annotated[float | None, PlainValidator(values.as_duration)] = None
    pin_quota: Annotated[int | None, PlainValidator(values.as_size_or_none)] = None
    etcd: Annotated[tuple[str, ...], PlainValidator(values.as_etcd_urls)] = ()
    cluster: Name = "default"
    advertise: Annotated[Address, PlainValidator(values.as_advertised)] | None = None
    lease: int = Field(default=5, ge=2, le=3600)
    repair_rate: Annotated[int, PlainValidator(values.as_rate), Field(default="100MB/s")]
    demote_to: Annotated[Address, PlainValidator(values.as_peer)] | None = None
    peer_transport: Literal["auto", "shm", "rdma", "tcp"] = "auto"
    tenants: dict[Name, Tenant] = Field(default_factory=dict, max_length=MAX_TENANTS)
    dram_readers: list[Name] = Field(default_factory=list, max_length=MAX_TENANTS)
    admin: Secret | None = None
    monitor: Secret | None = None
    peers: Secret | None = None
    tls: TlsSettings | None = None
    etcd_tls: TlsFiles | None = None

    @property
    def persistent(self) -> bool:
        return bool(self.flash or self.object)

    @property
    def cold_capacity(self) -> int:
        return sum(drive.size for drive in self.flash) + (self.object_size if self.object else 0)

    @property
    def capacity(self) -> int:
        """What the node can hold, each block once and uncompressed."""
        return max(self.dram, self.cold_capacity)

    @property
    def exposed(self) -> bool:
        return not _is_loopback(self.listen.host)

    @property
    def pin_quota_bytes(self) -> int:
        return self.dram // 4 if self.pin_quota is None else self.pin_quota

    @property
    def key_path(self) -> Path:
        return self.key_file or self.state / "master.key"

    @property
    def object_directory(self) -> Path | None:
        url = urlsplit(self.object or "")
        return Path(unquote(url.path)).resolve() if url.scheme == "file" else None

    @field_validator("dram")
    @classmethod
    def _fits_in_memory(cls, dram: int, info: ValidationInfo) -> int:
        if dram < MIN_DRAM:
            raise ValueError(f"{format_size(dram)} is below the minimum of {format_size(MIN_DRAM)}")
        # The arena is faulted in at start, so too large a one would meet the OOM killer.
        if dram >= (limit := machine.memory_limit()) and info.context != _ANY_MACHINE:
            raise ValueError(
                f"{format_size(dram)} does not fit in the {format_size(limit)} of memory "
                "that this machine or cgroup has"
            )
        return dram

    @field_validator("pin_quota")
    @classmethod
    def _leaves_room_to_work(cls, quota: int | None, info: ValidationInfo) -> int | None:
        if quota and quota > (most := info.data.get("dram", 2 * quota) // 2):
            raise ValueError(f"{format_size(quota)} is above half of dram, {format_size(most)}")
        return quota


_TABLES: dict[str, type[_Table]] = {
    **dict.fromkeys(("admin", "monitor", "peers"), Secret),
    "tenants": Tenant,
    "tls": TlsSettings,
    "etcd_tls": TlsFiles,
}


def load_config(file: Path | None = None, any_machine: bool = False, /, **flags: object) -> Config:
    """Flags override the file, except those that are None.

    With `any_machine`, the settings may need more memory than this machine has.
    """
    written = _read(file) if file else {}
    _add_credentials(written)
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        config = Config.model_validate(written | given, context=any_machine and _ANY_MACHINE)
    except ValidationError as error:
        # A misspelt setting comes first, since it may be the cause of the others.
        first = min(error.errors(), key=lambda e: e["type"] != "extra_forbidden")
        raise ConfigError(_explain(first, file, written, given)) from error
    _check_directories(config)
    if conflict := next(_conflicts(config), None):
        raise ConfigError(conflict)
    return config


def _add_credentials(written: dict[str, object]) -> None:
    for name in CREDENTIALS:
        if file := systemd.credential(name):
            heading, _, setting = name.rpartition(".")
            table = written.setdefault(heading, {}) if heading else written
            if isinstance(table, dict):
                table[setting] = str(file)


def _conflicts(config: Config) -> Iterator[str]:
    tls, clustered = config.tls, config.etcd or config.demote_to
    if config.exposed and not (config.tenants or (tls and tls.mutual) or config.insecure):
        yield (
            f"listen: {config.listen.host} is beyond loopback and the node has no authentication; "
            "give it tenants, as `ctxmem init` does, or on a network that you trust, "
            "add --insecure or set insecure = true"
        )
    if not config.tenants and (config.admin or config.monitor or config.peers):
        yield "[admin], [monitor] and [peers] need at least one [tenants.NAME]"
    for name in config.dram_readers:
        if name not in (config.tenants or [DEFAULT_TENANT]):
            hint = "" if config.tenants else f'; without [tenants], all are "{DEFAULT_TENANT}"'
            yield f"dram_readers: there is no tenant {name!r}{hint}"
    if clustered and config.tenants and not (config.peers and config.peers.token_file):
        yield "a node with tenants needs [peers] with a token_file, to be known to other nodes"
    if clustered and config.listen.host in values.WILDCARDS and not config.advertise:
        yield f"others cannot connect to {config.listen.host}; set advertise to this host's address"
    if config.demote_to and config.persistent:
        yield "demote_to is for a node without flash and without an object tier"
    if config.demote_to in (config.listen, config.advertise) and config.demote_to:
        yield "demote_to names this node itself"
    if (tls or config.etcd_tls) and not all(url.startswith("https:") for url in config.etcd):
        yield "with TLS, each etcd URL must start with https://"
    if tls and tls.mutual and not tls.ca:
        yield "tls.mutual needs tls.ca, the authority of the clients' certificates"
    if tls and tls.rdma == "off" and not isinstance(config.rdma, str):
        yield 'RDMA bypasses TLS; if the fabric encrypts it, set tls.rdma to "ipsec" or "external"'
    if tls and config.object and not (config.object_directory or config.encryption):
        yield "with TLS, a bucket needs encryption = true, since its link may be plain"


def _check_directories(config: Config) -> None:
    data = [drive.directory for drive in config.flash]
    data += filter(None, [config.object_directory])
    if len({config.state.resolve(), *data}) <= len(data):
        raise ConfigError(
            "state, each flash drive and the object tier need directories of their own"
        )
    for directory in data:
        if config.encryption and config.key_path.resolve().is_relative_to(directory):
            raise ConfigError(
                f"the key file {config.key_path} would lie beside the data that it protects, "
                f"in {directory}; move state or set key_file"
            )


def _read(file: Path) -> dict[str, object]:
    try:
        text = read_small(file).decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UsageError as error:
        raise ConfigError(str(error)) from error
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{file} is not UTF-8 text; save it as UTF-8") from error
    # The parser takes quadratic time and memory over the parts of a dotted key, which has one line.
    if any(line.count(".") > MAX_DOTS for line in text.split("\n")):
        raise ConfigError(f"{file}: a line has more than {MAX_DOTS:,} dots")
    try:
        written = tomllib.loads(text)
    except RecursionError:
        raise ConfigError(f"{file}: nested more than {MAX_NESTING} deep") from None
    except tomllib.TOMLDecodeError as error:
        # Quoting the line names the setting. The usual mistake is dram = 64G without quotes.
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1 if place else -1].strip()
        where = f" in {line[:80]!r}" if line and not _near_secrets(text) else ""
        raise ConfigError(f"{file} is not valid TOML: {error}{where}") from error
    except ValueError:
        raise ConfigError(f"{file}: a number has more than 64 bits") from None
    _check_values(written, file)
    return written


def _check_values(value: object, file: Path, depth: int = 0) -> None:
    """Refuses what is too deep or too long to be quoted in a message."""
    if depth > MAX_NESTING:
        raise ConfigError(f"{file}: nested more than {MAX_NESTING} deep")
    if isinstance(value, int) and value.bit_length() > 64:
        raise ConfigError(f"{file}: a number has more than 64 bits")
    if isinstance(value, str) and len(value) > MAX_TEXT:
        raise ConfigError(f"{file}: a text has more than {MAX_TEXT:,} characters")
    if isinstance(value, dict | list):
        for inner in (*value, *value.values()) if isinstance(value, dict) else value:
            _check_values(inner, file, depth + 1)


def _near_secrets(text: str) -> bool:
    """Whether the file names tokens. A faulty line may then hold one, and is not quoted."""
    return bool(re.search(r"token|\[\s*(tenants|admin|monitor|peers)", text))


def _explain(
    error: ErrorDetails,
    file: Path | None,
    written: Mapping[str, object],
    given: Mapping[str, object],
) -> str:
    place = [str(step) for step in error["loc"] if step != "[key]"]
    name, path = place[0], ".".join(place)
    if error["type"] == "extra_forbidden":
        fields = _TABLES.get(name, Config).model_fields if len(place) > 1 else Config.model_fields
        nearest = difflib.get_close_matches(place[-1].lower(), fields, n=1)
        known = textwrap.shorten(", ".join(sorted(fields)), 200, placeholder=" and more")
        hint = f"did you mean {nearest[0]!r}?" if nearest else f"the settings are {known}"
        if len(place) > 1 and place[-1] in Config.model_fields:
            hint = "it belongs above the first [table]"
        return f"{file}: unknown setting {path!r}; {hint}"
    if error["type"] == "value_error":
        problem = str(error["ctx"]["error"])
    elif error["type"] in ("model_type", "dict_type"):
        problem = f"it should be a table, headed [{path}{'.NAME' * (path == 'tenants')}]"
    else:
        problem = error["msg"].removeprefix("Input ")
        problem += "" if name in _TABLES else f", not {error['input']!r}"
    if name in given:
        return f"--{name.replace('_', '-')}: {problem}"
    return f"{file}: {path}: {problem}" if name in written else f"the default {name}: {problem}"
