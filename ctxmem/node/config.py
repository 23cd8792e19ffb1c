"""A node's settings, from a TOML file and from flags."""

import difflib
import ipaddress
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, NamedTuple
from urllib.parse import unquote, urlsplit

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_core import ErrorDetails

from ctxmem.addresses import DEFAULT_ADDRESS, parse_address, parse_rdma_device
from ctxmem.durations import parse_duration
from ctxmem.errors import Error, UsageError
from ctxmem.node import machine
from ctxmem.sizes import format_size, parse_size

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MIN_DRAM = 1 << 20
MIN_TIER = 16 << 20
OBJECT_SCHEMES = ("s3", "gs", "az", "abfss", "file")

Rdma = Literal["auto", "off"] | tuple[tuple[str, int | None, int | None], ...]


class ConfigError(Error):
    """A setting is wrong, or cannot be had on this machine."""


class Address(NamedTuple):
    host: str
    port: int


class Drive(NamedTuple):
    directory: Path
    size: int


def _size(value: object) -> int:
    return parse_size(str(value))


def _size_or_none(value: object) -> int | None:
    return None if value is None else _size(value)


def _duration(value: object) -> float | None:
    return None if value is None else parse_duration(str(value))


def _address(value: object) -> Address:
    try:
        return Address(*parse_address(str(value)))
    except UsageError as error:
        raise ValueError(str(error)) from error


def _path(value: object) -> Path:
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError(f"{value!r} is not a path")
    # Path.expanduser raises for a user without a home, as in many containers.
    return Path(os.path.expanduser(value))  # noqa: PTH111


def _tier_size(value: object) -> int:
    if (size := _size(value)) < MIN_TIER:
        raise ValueError(f"{format_size(size)} is below the minimum of {format_size(MIN_TIER)}")
    return size


def _drives(value: object) -> tuple[Drive, ...]:
    if not isinstance(value, list | tuple):
        raise ValueError(f'{value!r} is not a list such as ["/mnt/nvme0/ctxmem:1TB"]')
    drives = []
    for text in value:
        directory, _, size = str(text).strip().rpartition(":")
        if not directory:
            raise ValueError(f"{text!r} is not DIR:SIZE, such as /mnt/nvme0/ctxmem:1TB")
        if re.search(r":\s*[\d.]+\s*[A-Za-z]*[,;\s]", directory.rstrip()):
            raise ValueError(f"{text!r} names several drives; give each its own entry or flag")
        drives.append(Drive(_path(directory.rstrip()).resolve(), _tier_size(size)))
    if len({drive.directory for drive in drives}) < len(drives):
        raise ValueError("a directory is named twice")
    return tuple(drives)


def _object_url(value: object) -> str | None:
    if value is None:
        return None
    text = str(value).strip()
    url = urlsplit(text)
    is_file = url.scheme == "file"
    # Not url.password: a secret with a slash in it ends the host part early.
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


def _rdma(value: object) -> Rdma:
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


def _default_state() -> str:
    return f"{os.environ.get('XDG_STATE_HOME') or '~/.local/state'}/ctxmem"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


Size = Annotated[int, PlainValidator(_size)]
Port = Annotated[int, Field(ge=0, le=65535)]


class Config(BaseModel):
    """docs/configuration.md describes each setting."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", validate_default=True)

    insecure: bool = False  # ahead of listen, whose validator reads it
    listen: Annotated[Address, PlainValidator(_address), Field(default=DEFAULT_ADDRESS)]
    dram: Annotated[Size, Field(default="1GiB")]
    state: Annotated[Path, PlainValidator(_path), Field(default_factory=_default_state)]
    control_port: Port | None = None
    metrics_port: Port | None = None
    rdma: Annotated[Rdma, PlainValidator(_rdma)] = "auto"
    max_connections: int = Field(default=4096, ge=1, le=2**20)
    max_blocks: int = Field(default=50_000_000, ge=1, le=500_000_000)
    stall_timeout: float = Field(default=10, ge=0.01, le=86400, allow_inf_nan=False)
    flash: Annotated[tuple[Drive, ...], PlainValidator(_drives)] = ()
    object: Annotated[str | None, PlainValidator(_object_url)] = None
    object_size: Annotated[int, PlainValidator(_tier_size), Field(default="1TiB")]
    dwpd: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    compression: Literal["auto", "none", "lz4", "zstd"] = "auto"
    encryption: bool = True
    key_file: Annotated[Path, PlainValidator(_path)] | None = None
    prefetch: bool = True
    drain_timeout: float = Field(default=20, ge=0, le=86400, allow_inf_nan=False)
    policy: Literal["adaptive", "lru"] = "adaptive"
    ttl: Annotated[float | None, PlainValidator(_duration)] = None
    pin_quota: Annotated[int | None, PlainValidator(_size_or_none)] = None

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

    @field_validator("listen")
    @classmethod
    def _stays_on_loopback(cls, listen: Address, info: ValidationInfo) -> Address:
        if not (_is_loopback(listen.host) or info.data.get("insecure")):
            raise ValueError(
                f"{listen.host} is beyond loopback and the node has no authentication; "
                "on a network that you trust, add --insecure or set insecure = true"
            )
        return listen

    @field_validator("dram")
    @classmethod
    def _fits_in_memory(cls, dram: int) -> int:
        if dram < MIN_DRAM:
            raise ValueError(f"{format_size(dram)} is below the minimum of {format_size(MIN_DRAM)}")
        # The arena is faulted in at start, so too large a one would meet the OOM killer.
        if dram >= (limit := machine.memory_limit()):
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


def load_config(file: Path | None = None, **flags: object) -> Config:
    """Flags override the file, except those that are None."""
    written = _read(file) if file else {}
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        config = Config.model_validate(written | given)
    except ValidationError as error:
        # A misspelt setting comes first, since it may be the cause of the others.
        first = min(error.errors(), key=lambda e: e["type"] != "extra_forbidden")
        raise ConfigError(_explain(first, file, written, given)) from error
    _check_directories(config)
    return config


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
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{file} is not UTF-8 text; save it as UTF-8") from error
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # The line shows the setting, as in the commonest slip: dram = 64G, without quotes.
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1 if place else -1].strip()
        where = f" in {line[:80]!r}" if line else ""
        raise ConfigError(f"{file} is not valid TOML: {error}{where}") from error


def _explain(
    error: ErrorDetails,
    file: Path | None,
    written: Mapping[str, object],
    given: Mapping[str, object],
) -> str:
    name = str(error["loc"][0])
    if error["type"] == "extra_forbidden":
        nearest = difflib.get_close_matches(name.lower(), Config.model_fields, n=1)
        known = ", ".join(sorted(Config.model_fields))
        hint = f"did you mean {nearest[0]!r}?" if nearest else f"the settings are {known}"
        return f"{file}: unknown setting {name!r}; {hint}"
    if error["type"] == "value_error":
        problem = str(error["ctx"]["error"])
    else:
        problem = f"{error['msg'].removeprefix('Input ')}, not {error['input']!r}"
    if name in given:
        return f"--{name.replace('_', '-')}: {problem}"
    return f"{file}: {name}: {problem}" if name in written else f"the default {name}: {problem}"
