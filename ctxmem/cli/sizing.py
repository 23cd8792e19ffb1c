"""The options that turn blocks into bytes and money, for `replay`, `plan` and `explain`."""

from dataclasses import dataclass

import click

from ctxmem.cli import quantities
from ctxmem.cli.options import option_group
from ctxmem.cli.workload import MAX_SIMULATED_BLOCKS, Options, refuse
from ctxmem.text import printable
from ctxmem.types.capacity import LIVE_SHARE
from ctxmem.workload.costs import Prices
from ctxmem.workload.plan.model.caches import KV_DTYPES
from ctxmem.workload.plan.shape import Shape, read_shape
from ctxmem.workload.replay.outcome import Engines

MODEL_OPTIONS = ("kv_dtype", "tp", "checkpoint_tokens")
PRICE_OPTIONS = ("dram_price", "flash_price", "prefill_rate")

PRICE = quantities.between(0)

model_options = option_group(
    click.option(
        "--kv-dtype",
        type=click.Choice(list(KV_DTYPES)),
        help="The cache's.  [default: the model's]",
    ),
    click.option(
        "--tp", type=click.IntRange(1, 1024), default=1, help="An engine's tensor-parallel size."
    ),
    click.option(
        "--checkpoint-tokens",
        type=click.IntRange(1, 2**30),
        default=2048,
        help="Tokens between a hybrid model's stored recurrent states.",
    ),
)

price_options = option_group(
    click.option(
        "--prefill-rate",
        type=quantities.between(0.001),
        default=10_000.0,
        help="Tokens an engine prefills a second.",
    ),
    click.option("--dram-price", type=PRICE, help="The price of a GB of DRAM for a month."),
    click.option("--flash-price", type=PRICE, help="The price of a GB of flash for a month."),
)


def read_model(model: str, options: Options) -> Shape:
    shape = read_shape(model, options["kv_dtype"], options["tp"])
    for warning in shape.warnings:
        click.echo(f"Warning: {printable(warning)}", err=True)
    return shape


def optional_model(options: Options) -> Shape | None:
    """Reads --model, for a command that also works in blocks alone."""
    if options["model"]:
        return read_model(options["model"], options)
    refuse(MODEL_OPTIONS, "needs --model")
    if not options.get("block_bytes"):
        refuse(["dram", "flash", "hbm"], "is in bytes, so it needs --model")
    return None


def prices_from(options: Options, engines: Engines) -> Prices:
    return Prices(
        options["dram_price"],
        options["flash_price"],
        options["engine_price"],
        options["prefill_rate"],
        engines.count if engines.hbm_blocks else None,
    )


@dataclass(frozen=True)
class BlockBytes:
    """The size of one of a trace's blocks."""

    stored: float
    in_gpus: float  # more than is stored, where ranks hold copies of the same KV

    @classmethod
    def of(cls, shape: Shape, block_tokens: int, options: Options) -> "BlockBytes":
        stored = shape.stored_token_bytes(options["checkpoint_tokens"])
        in_gpus = stored - shape.token_bytes + shape.gpu_token_bytes
        return cls(stored * block_tokens, in_gpus * block_tokens)


def dram_blocks(options: Options, block: BlockBytes | None) -> int:
    return _blocks(options, "dram", "capacity_blocks", block.stored if block else None)


def flash_blocks(options: Options, block: BlockBytes | None) -> int:
    return _blocks(options, "flash", "flash_blocks", block.stored / LIVE_SHARE if block else None)


def engines_from(options: Options, block: BlockBytes | None) -> Engines:
    hbm = _blocks(options, "hbm", "hbm_blocks", block.in_gpus if block else None)
    if not hbm and options["engines"] > 1:
        refuse(["engines"], "changes nothing without --hbm-blocks or --hbm")
    return Engines(options["engines"], hbm, options["routing"], options["seed"])


def _blocks(options: Options, in_bytes: str, in_blocks: str, block_bytes: float | None) -> int:
    """Returns a capacity that either of two options may give, or 0."""
    if not (options[in_bytes] and block_bytes):
        return options.get(in_blocks) or 0
    refuse([in_blocks], f"and --{in_bytes} give the same capacity; leave one out")
    if not 1 <= (count := int(options[in_bytes] / block_bytes)) <= MAX_SIMULATED_BLOCKS:
        raise click.UsageError(f"--{in_bytes} must hold 1 to {MAX_SIMULATED_BLOCKS:,} blocks")
    return count
