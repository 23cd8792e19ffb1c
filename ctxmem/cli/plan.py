"""`ctxmem plan`: the hardware that a model and its traffic need."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import click

from ctxmem.cli import quantities, sizing, workload
from ctxmem.cli.options import json_option
from ctxmem.cli.progress import progress
from ctxmem.cli.workload import Options, refuse
from ctxmem.types.packing import usual_ratio
from ctxmem.workload.plan import page, report
from ctxmem.workload.plan.estimates import Assumptions, make_plan
from ctxmem.workload.plan.search import MOST_SIMULATIONS, SizeSearch
from ctxmem.workload.plan.shape import Shape
from ctxmem.workload.plan.traffic import TraceFindings, Traffic, steady_traffic, trace_traffic
from ctxmem.workload.replay.outcome import Engines, Setup

_POSITIVE = quantities.between(0.001)
_STEADY_OPTIONS = ("token_rate", "ttl", "dram_ttl", "hit_rate")


@click.command(context_settings={"show_default": True})
@click.argument("config", metavar="[MODEL]", required=False)
@sizing.model_options
@click.option("--token-bytes", type=quantities.size, help="A token's KV, in place of MODEL.")
@click.option(
    "--page-tokens",
    type=click.IntRange(1, 2**20),
    help="The engines' block size, from which the index is sized.  [default: vLLM's]",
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
@click.option("--dwpd", type=_POSITIVE, default=1.0, help="The drives' rated writes per day.")
@click.option("--latency", type=quantities.duration, default="1ms", help="A load's fixed cost.")
@sizing.price_options
@click.option(
    "--engine-price", type=sizing.PRICE, help="The price of one engine's GPUs for an hour."
)
@click.option("--html", type=workload.OUTPUT_PATH, help="Also write the plan as a page.")
@json_option
def plan(config: str | None, html: Path | None, as_json: bool, **options: Any) -> None:
    """Model the nodes, DRAM, flash, bandwidth, endurance and cost of caching a model's KV.

    MODEL is a config.json, its folder, or a name on the Hugging Face hub. Describe the traffic with
    --token-rate and --ttl, or with --trace.
    """
    workload.check_folders(html=html)
    shape = _shape(config, options)
    packing = usual_ratio(shape.kv_dtype) if options["packed"] else 1
    if not options["drive_size"]:
        refuse(["drives"], "needs --drive-size")
    traffic: Traffic | None
    if options["paths"] or options["generate"]:
        traffic, findings = _from_trace(shape, packing, options)
    else:
        token_bytes = shape.stored_token_bytes(options["checkpoint_tokens"])
        traffic, findings = _from_rate(token_bytes, packing, options), None
    assumptions = Assumptions(
        **vars(sizing.prices_from(options, findings.setup.engines if findings else Engines())),
        checkpoint_tokens=options["checkpoint_tokens"],
        block_tokens=options["page_tokens"] or shape.block_tokens,
        latency_seconds=options["latency"],
        bandwidths=workload.bandwidths_from(options),
        write_bytes_per_s=options["write_rate"],
        drives=options["drives"],
        drive_bytes=options["drive_size"],
        rated_dwpd=options["dwpd"],
    )
    made = make_plan(shape, assumptions, traffic, findings)
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(made), indent=2))
    else:
        workload.print_report(report.introduction(made), report.tables(made))
    if html:
        html.write_text(page.render(made), "utf-8")


def _shape(config: str | None, options: Options) -> Shape:
    if bool(config) == bool(options["token_bytes"]):
        raise click.UsageError("give either a model's config.json or hub name, or --token-bytes")
    if config:
        return sizing.read_model(config, options)
    refuse(["kv_dtype"], "needs a config.json")
    description = "full attention, of the size given"
    return Shape(description, options["token_bytes"], stored_shards=options["tp"])


def _from_rate(token_bytes: float, packing: float, options: Options) -> Traffic | None:
    refuse([*workload.TRACE_OPTIONS, "dram", "flash"], "needs --trace or --generate")
    if options["token_rate"] and options["ttl"]:
        steady = {name: options[name] for name in _STEADY_OPTIONS}
        return steady_traffic(token_bytes, packing=packing, **steady)
    refuse(_STEADY_OPTIONS, "takes effect only with both --token-rate and --ttl")
    if not (options["write_rate"] and options["drive_size"]):
        reason = "needs traffic, or both --write-rate and --drive-size"
        refuse(["write_rate", "drive_size", "page_tokens"], reason)
    return None


def _from_trace(shape: Shape, packing: float, options: Options) -> tuple[Traffic, TraceFindings]:
    refuse(_STEADY_OPTIONS, "is for a steady load, not for a trace")
    trace, source = workload.load_trace(options["paths"], options)
    trace.check_rates("give --token-rate instead")
    block = sizing.BlockBytes.of(shape, trace.block_tokens, options)
    dram, flash = sizing.dram_blocks(options, block), sizing.flash_blocks(options, block)
    engines = sizing.engines_from(options, block)
    setup, search = Setup(dram, flash, options["policy"], options["hints"], engines, packing), None
    if not dram:
        with progress("Searching for sizes", MOST_SIMULATIONS) as advance:
            search = SizeSearch(trace, setup, advance)
            setup = search.run()
    with progress("Simulating", len(trace)) as advance:
        checkpoint_tokens = options["checkpoint_tokens"]
        traffic, findings = trace_traffic(trace, source, shape, checkpoint_tokens, setup, advance)
    if search:
        tried, step = search.sizes_tried(block.stored), search.estimator.step
        findings = dataclasses.replace(findings, sizes_tried=tried, sampling_step=step)
    return traffic, findings
