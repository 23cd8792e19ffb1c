"""`ctxmem plan`: the hardware that a model and its traffic need."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import click

from ctxmem.cli import quantities, workload
from ctxmem.cli.options import json_option
from ctxmem.cli.progress import progress
from ctxmem.cli.workload import Options, refuse
from ctxmem.types.capacity import LIVE_SHARE
from ctxmem.types.packing import usual_ratio
from ctxmem.workload.plan import report
from ctxmem.workload.plan.config import ConfigFile
from ctxmem.workload.plan.estimates import Assumptions, make_plan
from ctxmem.workload.plan.shape import KV_DTYPES, Shape, shape_of
from ctxmem.workload.plan.traffic import TraceFindings, Traffic, steady_traffic, trace_traffic
from ctxmem.workload.replay.outcome import Setup

_POSITIVE, _PRICE = quantities.between(0.001), quantities.between(0)
_STEADY_OPTIONS = ("token_rate", "ttl", "dram_ttl", "hit_rate")
_ENGINE_BLOCK_TOKENS = 16


@click.command(context_settings={"show_default": True})
@click.argument("config", type=click.Path(exists=True, path_type=Path), required=False)
@click.option(
    "--kv-dtype", type=click.Choice(list(KV_DTYPES)), help="The cache's.  [default: the model's]"
)
@click.option("--token-bytes", type=quantities.size, help="A token's KV, in place of CONFIG.")
@click.option(
    "--checkpoint-tokens",
    type=click.IntRange(1, 2**30),
    default=2048,
    help="Tokens between a hybrid model's stored recurrent states.",
)
@click.option("--token-rate", type=_POSITIVE, help="New tokens to store, each second.")
@click.option("--ttl", type=quantities.duration, help="How long they are kept, as in 3600 or 1h.")
@click.option("--dram-ttl", type=quantities.duration, default="5m", help="How long, in DRAM.")
@click.option(
    "--hit-rate",
    type=quantities.between(0, 0.9999),
    default=0.95,
    help="With --token-rate, the share of tokens that are loaded and not new.",
)
@click.option(
    "--trace",
    "paths",
    type=workload.TRACE_PATH,
    multiple=True,
    help="Simulate this trace, in place of --token-rate.",
)
@click.option("--dram", type=quantities.size, help="With a trace, the DRAM to assume.")
@click.option("--flash", type=quantities.size, help="With a trace, the flash to assume.")
@workload.workload_options
@click.option(
    "--write-rate", type=quantities.rate, help="Onto the drives.  [default: the traffic's]"
)
@click.option("--drives", type=click.IntRange(1, 10**6), default=1, help="How many drives.")
@click.option("--drive-size", type=quantities.size, help="The size of each drive, as in 12.8TB.")
@click.option(
    "--prefill-rate", type=_POSITIVE, default=10_000.0, help="Tokens an engine prefills a second."
)
@click.option("--latency", type=quantities.duration, default="1ms", help="A load's fixed cost.")
@click.option("--dram-price", type=_PRICE, help="The price of a GB of DRAM for a month.")
@click.option("--flash-price", type=_PRICE, help="The price of a GB of flash for a month.")
@click.option("--engine-price", type=_PRICE, help="The price of one engine's GPUs for an hour.")
@json_option
def plan(config: Path | None, as_json: bool, **options: Any) -> None:
    """Model the DRAM, flash, bandwidth, endurance and cost of caching a model's KV.

    CONFIG is the model's config.json, or its folder. Describe the traffic with --token-rate and
    --ttl, or with --trace. Without a trace, --block-tokens is the engines' block size, by default
    16, from which the index is sized.
    """
    shape = _shape(config, options)
    token_bytes = shape.stored_token_bytes(options["checkpoint_tokens"])
    traffic, findings = None, None
    packing = usual_ratio(shape.kv_dtype) if options["packed"] else 1
    if not options["drive_size"]:
        refuse(["drives"], "needs --drive-size")
    if options["paths"] or options["generate"]:
        traffic, findings = _from_trace(token_bytes, packing, options)
        block_tokens = findings.facts.block_tokens
    else:
        traffic = _from_rate(token_bytes, packing, options)
        block_tokens = options["block_tokens"] or _ENGINE_BLOCK_TOKENS
    assumptions = Assumptions(
        checkpoint_tokens=options["checkpoint_tokens"],
        block_tokens=block_tokens,
        prefill_tokens_per_s=options["prefill_rate"],
        latency_seconds=options["latency"],
        bandwidths=workload.bandwidths_from(options),
        write_bytes_per_s=options["write_rate"],
        drives=options["drives"],
        drive_bytes=options["drive_size"],
        dram_price=options["dram_price"],
        flash_price=options["flash_price"],
        engine_price=options["engine_price"],
        engines=options["engines"] if options["hbm_blocks"] else None,
    )
    made = make_plan(shape, assumptions, traffic, findings)
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(made), indent=2))
    else:
        workload.print_report(report.introduction(made), report.tables(made))


def _shape(config: Path | None, options: Options) -> Shape:
    if bool(config) == bool(options["token_bytes"]):
        raise click.UsageError("give either a model's config.json or --token-bytes")
    if config:
        return shape_of(ConfigFile(config), options["kv_dtype"])
    refuse(["kv_dtype"], "needs a config.json")
    return Shape("full attention, of the size given", options["token_bytes"])


def _from_rate(token_bytes: float, packing: float, options: Options) -> Traffic | None:
    for_traces = [name for name in workload.TRACE_OPTIONS if name != "block_tokens"]
    refuse([*for_traces, "dram", "flash"], "needs --trace or --generate")
    if options["token_rate"] and options["ttl"]:
        steady = {name: options[name] for name in _STEADY_OPTIONS}
        return steady_traffic(token_bytes, packing=packing, **steady)
    refuse(_STEADY_OPTIONS, "takes effect only with both --token-rate and --ttl")
    if not (options["write_rate"] and options["drive_size"]):
        reason = "needs traffic, or both --write-rate and --drive-size"
        refuse(["write_rate", "drive_size", "block_tokens"], reason)
    return None


def _from_trace(
    token_bytes: float, packing: float, options: Options
) -> tuple[Traffic, TraceFindings]:
    refuse(_STEADY_OPTIONS, "is for a steady load, not for a trace")
    engines = workload.engines_from(options)
    trace, source = workload.load_trace(options["paths"], options)

    def blocks(name: str, live_share: float) -> int:
        count = int((options[name] or 0) * live_share / (token_bytes * trace.block_tokens))
        if options[name] and not 1 <= count <= workload.MAX_BLOCKS:
            raise click.UsageError(f"--{name} must hold 1 to {workload.MAX_BLOCKS:,} blocks")
        return count

    dram, flash = blocks("dram", 1), blocks("flash", LIVE_SHARE)
    setup = Setup(dram, flash, options["policy"], options["hints"], engines, packing)
    with progress("Simulating sizes", 1) as advance:
        return trace_traffic(trace, source, token_bytes, setup, advance)
