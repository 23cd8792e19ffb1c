"""`ctxmem connect`: prints an engine's flags. It imports no engine."""

import functools
import json
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import click

import ctxmem
from ctxmem.addresses import split_addresses
from ctxmem.cli.options import CREDENTIALS, json_option, node_option, variable_of
from ctxmem.client.client import open_client
from ctxmem.credentials import Credentials
from ctxmem.sizes import parse_size
from ctxmem.text import printable

CHECK_SECONDS = 2.0

_Command = Callable[..., None]
_Settings = Mapping[str, object]


@click.group()
def connect() -> None:
    """Print the flags that make an engine use a node, quoted for a shell.

    It also tries the node with the token, and warns if an engine on this host could not use it.
    """


def _engine(command: _Command) -> click.Command:
    """Adds the options of every engine, and passes them to the command as connector settings."""
    weights_option = click.option(
        "--weights-id",
        metavar="NAME",
        help="Stands for the weights. Engines with the same name share blocks.",
    )
    packed_option = click.option(
        "--packed", is_flag=True, help="Keep blocks compressed on the wire and in DRAM."
    )
    replicas_option = click.option(
        "--replicas",
        type=click.IntRange(1, 2),
        default=1,
        metavar="N",
        show_default=True,
        help="How many nodes of a cluster keep each block.",
    )
    check_option = click.option("--no-check", is_flag=True, help="Do not contact the node.")

    @functools.wraps(command)
    def checked(
        node: str,
        weights_id: str | None,
        packed: bool,
        replicas: int,
        no_check: bool,
        portable: bool = False,
        **options: object,
    ) -> None:
        command(_settings(node, weights_id, packed, portable, replicas), **options)
        for address in () if no_check else split_addresses(node):
            _check(address)

    with_options = weights_option(
        packed_option(replicas_option(check_option(json_option(checked))))
    )
    return connect.command()(node_option(with_options))


def _check(address: str) -> None:
    try:
        open_client(address, "tcp", Credentials.of(), CHECK_SECONDS, follow=False).close()
    except ctxmem.Error as error:
        click.echo(printable(f"Warning: {error}"), err=True)


_portable_option = click.option(
    "--portable",
    is_flag=True,
    help="Share blocks across parallel sizes, GPUs, releases and engines.",
)
_nixl_option = click.option(
    "--nixl",
    type=click.Choice(["prefill", "decode"]),
    help="Run beside NixlConnector, in that role of a disaggregated pair.",
)


def _pool_size(text: str) -> int:
    if not (size := parse_size(text)):
        raise ValueError("it must be more than 0")
    return size


@_engine
@click.option(
    "--tier",
    type=_pool_size,
    metavar="SIZE",
    help="Use ctxmem as a tier behind vLLM's own host pool of this size, such as 16GiB.",
)
@_portable_option
@_nixl_option
def vllm(settings: _Settings, as_json: bool, tier: int | None, nixl: str | None) -> None:
    """Flags for `vllm serve`.

    \b
    Paste them, or pass them with eval, which removes their quotes:
      eval "vllm serve MODEL $(ctxmem connect vllm)"
    """
    if tier and "portable" in settings:
        raise click.UsageError("--portable needs the direct connector, so it excludes --tier")
    transfer = _vllm_direct(settings) if tier is None else _vllm_tier(settings, tier)
    _show(as_json, args=["--kv-transfer-config", _compact(_beside_nixl(transfer, nixl))])


@_engine
@_portable_option
@_nixl_option
def dynamo(settings: _Settings, as_json: bool, nixl: str | None) -> None:
    """Flags for a `python -m dynamo.vllm` worker."""
    transfer = _beside_nixl(_vllm_direct(settings), nixl)
    mode = ["--disaggregation-mode", nixl] if nixl else []
    _show(as_json, args=[*mode, "--kv-transfer-config", _compact(transfer)])


@_engine
@_portable_option
def sglang(settings: _Settings, as_json: bool) -> None:
    """Flags for `sglang serve`."""
    extra = {
        "backend_name": "ctxmem",
        "module_path": "ctxmem.connectors.sglang",
        "class_name": "CtxmemStorage",
        "interface_v1": 1,
        "hicache_storage_pass_prefix_keys": True,
        **settings,
    }
    backend = ["--enable-hierarchical-cache", "--hicache-storage-backend", "dynamic"]
    _show(as_json, args=[*backend, "--hicache-storage-backend-extra-config", _compact(extra)])


@_engine
@click.option("--l2", is_flag=True, help="Print the flag for `lmcache server` instead.")
def lmcache(settings: _Settings, as_json: bool, l2: bool) -> None:
    """Environment variables for an engine that runs LMCache."""
    module = {"module_path": "ctxmem.connectors.lmcache"}
    if "weights_id" not in settings:
        click.echo(
            "Without --weights-id, chunks are shared only if the weights can be identified.",
            err=True,
        )
    if l2:
        adapter = {**module, "class_name": "CtxmemL2Adapter", "adapter_params": settings}
        _show(as_json, args=["--l2-adapter", _compact({"type": "plugin", **adapter})])
        return
    plugin = {**module, "class_name": "CtxmemRemoteConnector", **settings}
    extra = {f"remote_storage_plugin.ctxmem.{name}": value for name, value in plugin.items()}
    env = {
        "LMCACHE_REMOTE_STORAGE_PLUGINS": "ctxmem",
        "LMCACHE_EXTRA_CONFIG": _compact(extra),
        # By default LMCache derives keys from Python's hash(), which differs between processes.
        "LMCACHE_PRE_CACHING_HASH_ALGORITHM": "sha256_cbor",
        "PYTHONHASHSEED": "0",
    }
    _show(as_json, env=env)


def _settings(
    node: str, weights_id: str | None, packed: bool, portable: bool, replicas: int
) -> _Settings:
    settings: dict[str, object] = {"address": ",".join(split_addresses(node))}
    settings |= {name: True for name, on in (("portable", portable), ("packed", packed)) if on}
    if replicas > 1:
        settings["replicas"] = replicas
    for name in CREDENTIALS:
        if value := os.environ.get(variable_of(name)):
            settings[name] = value if name.endswith("name") else str(Path(value).absolute())
    if weights_id == "":
        raise click.BadParameter("it must not be empty", param_hint="--weights-id")
    return settings if weights_id is None else {**settings, "weights_id": weights_id}


def _vllm_direct(settings: _Settings) -> dict[str, object]:
    return {
        "kv_connector": "CtxmemConnector",
        "kv_connector_module_path": "ctxmem.connectors.vllm",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": settings,
    }


def _vllm_tier(settings: _Settings, host_bytes: int) -> dict[str, object]:
    tier = {"type": "CtxmemTier", "module_path": "ctxmem.connectors.vllm", **settings}
    return {
        "kv_connector": "CtxmemOffloadingConnector",
        "kv_connector_module_path": "ctxmem.connectors.vllm",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {
            "spec_name": "TieringOffloadingSpec",
            "cpu_bytes_to_use": host_bytes,
            "secondary_tiers": [tier],
        },
    }


def _beside_nixl(transfer: dict[str, object], role: str | None) -> dict[str, object]:
    if role is None:
        return transfer
    kv_role = "kv_producer" if role == "prefill" else "kv_consumer"
    children = [{"kv_connector": "NixlConnector", "kv_role": kv_role}, transfer]
    return {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"connectors": children},
    }


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _show(as_json: bool, args: Sequence[str] = (), env: Mapping[str, str] | None = None) -> None:
    env = env or {}
    if as_json:
        click.echo(json.dumps({"args": args, "env": env}, indent=2))
    else:
        assignments = (f"{name}={shlex.quote(value)}" for name, value in env.items())
        click.echo(" ".join([*assignments, *map(shlex.quote, args)]))
