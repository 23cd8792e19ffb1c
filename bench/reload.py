"""`python -m bench.reload`: the time to first token from a stored prefix, and from a prefill."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import click
import torch
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

from bench import command, markdown
from bench.stores.node import start_node
from ctxmem.connectors.transformers import PrefixCache

# The shape of Llama 3.1 8B. Speed does not depend on the weights, so they are random.
GEOMETRY: dict[str, Any] = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
LAYER_BYTES_A_TOKEN, BLOCK_TOKENS = 4096, 64


@torch.no_grad()
def first_token(
    model: Any, prompt: torch.Tensor, start: Callable[[], DynamicCache]
) -> tuple[float, DynamicCache]:
    began, cache = time.perf_counter(), start()
    rest = prompt[:, cache.get_seq_length() :]
    output = model(input_ids=rest, past_key_values=cache, use_cache=True, logits_to_keep=1)
    output.logits.argmax().item()  # waits for the device
    return time.perf_counter() - began, cache


def compare(model: Any, store: PrefixCache, tokens: int, runs: int) -> list[str]:
    prompt = torch.randint(GEOMETRY["vocab_size"], (1, tokens), device=model.device)
    stored = (tokens - 1) // BLOCK_TOKENS * BLOCK_TOKENS

    def median(start: Callable[[], DynamicCache]) -> float:
        return statistics.median(first_token(model, prompt, start)[0] for _ in range(runs))

    def empty() -> DynamicCache:
        return DynamicCache(config=model.config)

    computed: Any = first_token(model, prompt, empty)[1]
    store.save(prompt, computed)
    restored: Any = store.restore(prompt)
    if restored.get_seq_length() != stored or not all(
        torch.equal(getattr(ours, part), getattr(theirs, part)[:, :, :stored])
        for ours, theirs in zip(restored.layers, computed.layers, strict=True)
        for part in ("keys", "values")
    ):
        raise click.ClickException("blocks were lost or wrong")
    del computed, restored
    prefill, reload = median(empty), median(lambda: store.restore(prompt))
    return [f"{tokens:,}", f"{prefill:.3f}", f"{reload:.3f}", f"{prefill / reload:.1f}x"]


@click.command()
@click.option(
    "--tokens",
    type=click.IntRange(BLOCK_TOKENS + 1, GEOMETRY["max_position_embeddings"]),
    multiple=True,
    default=(8192, 32768, 131072),
    show_default=True,
    help="A prompt's length. May be repeated.",
)
@click.option("--layers", type=click.IntRange(1), default=32, show_default=True)
@command.runs_option
def main(tokens: Sequence[int], layers: int, runs: int) -> None:
    """Time both through the transformers connector, on a GPU if there is one.

    The defaults need about 50 GiB on the GPU and 45 GiB on the host. Give a CPU fewer of each.
    """
    on_gpu = torch.cuda.is_available()
    with torch.device("cuda" if on_gpu else "cpu"):
        config = LlamaConfig(**GEOMETRY, num_hidden_layers=layers)
        build: Callable[..., Any] = AutoModelForCausalLM.from_config
        model = build(config, dtype=torch.bfloat16).eval()
    dram = sum(tokens) * layers * LAYER_BYTES_A_TOKEN * 9 // 8
    with (
        start_node(dram) as node,
        PrefixCache(model, node.address, block_tokens=BLOCK_TOKENS) as store,
    ):
        rows = [compare(model, store, length, runs) for length in tokens]
    click.echo(markdown.table(["Tokens", "Prefill, s", "Reload, s", "Sooner by"], rows))
    click.echo(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, {layers} layers.")


if __name__ == "__main__":
    main()
