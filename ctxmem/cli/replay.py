"""`ctxmem replay`: what a trace hits, in the simulator, on running nodes or in an engine."""

import contextlib
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import ctxmem
from ctxmem.addresses import DEFAULT_ADDRESS
from ctxmem.cli import quantities, sizing, workload
from ctxmem.cli.options import credential_options, json_option
from ctxmem.cli.progress import progress
from ctxmem.cli.remote import call, node_status, warn_of
from ctxmem.cli.replay_engine import ENGINE_ONLY, engine_options, replay_on_engine
from ctxmem.cli.sizing import BlockBytes
from ctxmem.cli.workload import Options, refuse
from ctxmem.types.packing import usual_ratio
from ctxmem.v1 import control_pb2 as pb
from ctxmem.workload.provenance import Provenance, provenance
from ctxmem.workload.replay import curves, live, page, report, simulation
from ctxmem.workload.replay.outcome import Outcome, Setup
from ctxmem.workload.replay.summary import LiveFacts, Summary, savings_of, summarise, timeline
from ctxmem.workload.tables import decimal_size, duration
from ctxmem.workload.traces.trace import Trace

Played = tuple[Trace, Outcome, Summary, Provenance]

LIVE_BLOCK_BYTES = 4096
HITS = "lookup_hit_blocks_total"
SIMULATED_TOKEN_BYTES = 128 << 10  # an 8B model with GQA, in bfloat16

_SIMULATED_ONLY = (
    *("dram", "capacity_blocks", "flash", "flash_blocks", "hbm"),
    *("policy", "packed", "link_bandwidth", "flash_bandwidth"),
    *sizing.MODEL_OPTIONS,
    *sizing.PRICE_OPTIONS,
)
_LIVE_ONLY = ("node", "transport", "time_scale", "hardware")
_NOT_FOR_ENGINES = ("simulate", "node", "transport", "block_bytes", "engines", "hbm_blocks")
_GRANULE = 64  # a node rounds each block up to a multiple of this


@click.command(context_settings={"show_default": True})
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=workload.TRACE_PATH)
@click.option("--simulate", is_flag=True, help="Run a node's store here, on a virtual clock.")
@click.option(
    "--model",
    help="With --simulate, the model's config.json, folder or hub name, which gives the blocks' "
    "size. With --engine, the model to request.  [default: the engine's first]",
)
@sizing.model_options
@click.option("--dram", type=quantities.size, help="A simulated node's DRAM, as in 512GB.")
@click.option(
    "--capacity-blocks",
    type=click.IntRange(1, workload.MAX_SIMULATED_BLOCKS),
    help="The same, in the trace's blocks.",
)
@click.option("--flash", type=quantities.size, help="A simulated node's drives, as in 30TB.")
@click.option("--flash-blocks", type=workload.BLOCKS, default=0, help="The blocks that they hold.")
@sizing.price_options
@click.option(
    "--engine-price",
    "--price",
    "engine_price",
    type=sizing.PRICE,
    help="The price of one engine's GPUs for an hour.",
)
@click.option(
    "--node",
    metavar="HOST:PORT",
    default=DEFAULT_ADDRESS,
    envvar="CTXMEM_NODE",
    help="A live node, or several with commas between.",
)
@credential_options
@click.option(
    "--transport",
    type=click.Choice(["auto", "rdma", "shm", "tcp"]),
    default="auto",
    help="How a live replay's payload moves.",
)
@click.option(
    "--time-scale",
    type=quantities.between(0.001),
    default=1.0,
    help="Seconds of the trace that a live replay plays in each second.",
)
@click.option(
    "--block-bytes",
    type=quantities.size,
    help="A block's size.  [default: 4KiB live; simulated, the model's or 128KiB a token]",
)
@engine_options
@workload.workload_options
@click.option(
    "--hardware", metavar="TEXT", help="What the nodes or the engine run on, for the page."
)
@click.option("--html", type=workload.OUTPUT_PATH, help="Also write a report with plots.")
@json_option
def replay(paths: Sequence[Path], html: Path | None, as_json: bool, **options: Any) -> None:
    """Play a weka (AgentX), Mooncake or Bailian trace, and report what hits.

    Each PATH is a file or a folder, plain or compressed. With --engine, the trace goes through that
    engine, and the report is of its speed. With neither that nor --simulate, it is played against
    running nodes, where it evicts cached blocks as real traffic would.
    """
    workload.check_folders(html=html, out=options["out"])
    if options["engine"]:
        refuse([*_SIMULATED_ONLY, *_NOT_FOR_ENGINES], "has no effect with --engine")
        return replay_on_engine(paths, options, html, as_json)
    refuse(ENGINE_ONLY, "needs --engine")
    played = (_simulated if options["simulate"] else _live)(paths, options)
    trace, outcome, summary, made = played
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(summary), indent=2))
    else:
        workload.print_report(report.introduction(summary), report.tables(summary))
    if html:
        with progress("Simulating other capacities", curves.CURVE_POINTS) as advance:
            curve = curves.capacity_curve(trace, summary.setup, advance)
        html.write_text(page.render(summary, timeline(trace, outcome), curve, made), "utf-8")


def _simulated(paths: Sequence[Path], options: Options) -> Played:
    refuse(_LIVE_ONLY, "is for a live replay, not for --simulate")
    if not (options["capacity_blocks"] or options["dram"]):
        raise click.UsageError("--simulate needs --capacity-blocks, or --dram and --model")
    if shape := sizing.optional_model(options):
        refuse(["block_bytes"], "and --model both give a block's size; leave one out")
    trace, source = workload.load_trace(paths, options)
    size = options["block_bytes"] or SIMULATED_TOKEN_BYTES * trace.block_tokens
    block = BlockBytes.of(shape, trace.block_tokens, options) if shape else BlockBytes(size, size)
    setup = Setup(
        sizing.dram_blocks(options, block),
        sizing.flash_blocks(options, block),
        options["policy"],
        options["hints"],
        sizing.engines_from(options, block),
        usual_ratio(shape.kv_dtype if shape else "bfloat16") if options["packed"] else 1,
    )
    if (prices := sizing.prices_from(options, setup.engines)).any_known:
        trace.check_rates("leave out the prices")
    with progress("Simulating", len(trace)) as advance:
        outcome = simulation.simulate(trace, setup, advance)
    block_bytes, bandwidths = round(block.stored), workload.bandwidths_from(options)
    seconds = bandwidths.load_seconds(outcome, block_bytes / setup.packing)
    if shape:
        loaded = outcome.node_hits * trace.block_tokens
        seconds *= shape.loaded_share(loaded, options["checkpoint_tokens"])
    summary = dataclasses.replace(
        summarise(trace, source, setup, outcome, seconds, block_bytes, bandwidths),
        gain_from_packing=simulation.gain_from_packing(trace, setup, outcome),
        model=shape.description if shape else None,
        savings=savings_of(trace, setup, outcome, block_bytes, prices),
    )
    link, flash = decimal_size(bandwidths.link), decimal_size(bandwidths.flash)
    hardware = f"Modelled: one node, with a link of {link}/s and drives that give {flash}/s"
    return trace, outcome, summary, provenance(hardware)


def _live(paths: Sequence[Path], options: Options) -> Played:
    refuse(_SIMULATED_ONLY, "needs --simulate; a live node has its own")
    refuse(["model", "engine_price"], "needs --engine or --simulate")
    block_bytes, scale = options["block_bytes"] or LIVE_BLOCK_BYTES, options["time_scale"]
    if block_bytes % _GRANULE:
        raise click.UsageError(f"--block-bytes must be a multiple of {_GRANULE} in a live replay")
    nodes = node_status(options["node"])["nodes"]
    setup = _setup_of(nodes, options, block_bytes)
    trace, source = workload.load_trace(paths, options)
    payload = live.Payload(block_bytes)
    with contextlib.ExitStack() as stack:
        stack.callback(_purge, options["node"], payload.model)
        client = stack.enter_context(ctxmem.connect(options["node"], options["transport"]))
        label = (
            f"Replaying, for {duration(trace.seconds / scale)} or more at --time-scale {scale:g}"
        )
        with progress(label, len(trace)) as advance:
            player = live.LiveReplay(trace, setup, client, payload)
            outcome = player.run(scale, lambda: _flash_totals(options["node"]), advance)
        addresses, transport = client.nodes, str(client.transport)
    facts = LiveFacts(addresses, transport, scale, outcome.wall_seconds, outcome.failed_blocks)
    summary = summarise(trace, source, setup, outcome, outcome.load_seconds, block_bytes, facts)
    versions = sorted({f"nodes {node['version']}" for node in nodes})
    return trace, outcome, summary, provenance(options["hardware"], versions)


def _setup_of(nodes: Sequence[Any], options: Options, block_bytes: int) -> Setup:
    tiers = [node["tiers"] for node in nodes]
    dram, flash = (
        [one[tier]["capacity_bytes"] // block_bytes for one in tiers] for tier in ("dram", "flash")
    )
    if not all(dram):
        raise click.UsageError("--block-bytes is more than a node's DRAM")
    return Setup(sum(dram), sum(flash), None, options["hints"], sizing.engines_from(options, None))


def _flash_totals(addresses: str) -> live.FlashTotals:
    counters = [node["counters"] for node in node_status(addresses)["nodes"]]
    return live.FlashTotals(
        sum(one[HITS] - one[f"{HITS}.dram"] for one in counters),
        sum(one.get("flash_written_bytes_total", 0) for one in counters),
    )


def _purge(address: str, model: str) -> None:
    """Purges the replay's blocks. They are hidden at once, and erased in the background."""
    request = pb.PurgeRequest(selector=pb.Selector(model=model), wait_seconds=1)
    try:
        warn_of(call(address, "Purge", request, pb.PurgeResponse).missed)
    except ctxmem.Error as error:
        click.echo(f"Warning: the blocks of {model} were not purged: {error}", err=True)
