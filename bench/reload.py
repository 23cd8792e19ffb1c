"""`python -m bench.reload`: the time to first token from a stored prefix, and from a prefill."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import click
import torch
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

import ctxmem
from bench import command, markdown
from bench.gpu import await_pinned_arena
from bench.stores.node import start_node

# The shape of Llama 3.1 8B. Speed does not depend on the weights, so they are random.
LAYERS = 32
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


class DevicePrefixCache:
    """Moves a model's KV straight between its device and the node, as a connector does."""

    def __init__(self, client: ctxmem.Client, config: Any, device: torch.device) -> None:
        self._client, self._config, self._device = client, config, device
        block_bytes = config.num_hidden_layers * LAYER_BYTES_A_TOKEN * BLOCK_TOKENS
        self._cache = client.namespace("bench", "bfloat16", BLOCK_TOKENS, block_bytes)

    def save(self, prompt: torch.Tensor, computed: Any) -> None:
        keys = self._cache.keys(prompt[0, :-1].cpu())
        tensors = [t.contiguous() for layer in computed.layers for t in (layer.keys, layer.values)]
        self._cache.put(keys, _pages(tensors, len(keys)))

    def restore(self, prompt: torch.Tensor) -> DynamicCache:
        keys, config = self._cache.keys(prompt[0, :-1].cpu()), self._config
        found, cache = self._cache.lookup(keys), DynamicCache(config=config)
        shape = (1, config.num_key_value_heads, found * BLOCK_TOKENS, config.head_dim)
        tensors = [
            torch.empty(shape, dtype=torch.bfloat16, device=self._device)
            for _ in range(2 * config.num_hidden_layers)
        ]
        if not found or not self._cache.get(keys[:found], _pages(tensors, found)).ok.all():
            raise click.ClickException("blocks were lost")
        layer: Any
        for layer, key, value in zip(cache.layers, tensors[::2], tensors[1::2], strict=True):
            layer.lazy_initialization(key, value)
            layer.keys, layer.values = key, value
        return cache


def _pages(tensors: Sequence[torch.Tensor], blocks: int) -> ctxmem.Pages:
    heads = (head[: blocks * BLOCK_TOKENS] for tensor in tensors for head in tensor[0])
    return ctxmem.Pages([head.view(blocks, -1) for head in heads])


def compare(model: Any, store: DevicePrefixCache, tokens: int, runs: int) -> list[str]:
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
@click.option("--layers", type=click.IntRange(1), default=LAYERS, show_default=True)
@command.runs_option
def main(tokens: Sequence[int], layers: int, runs: int) -> None:
    """Time both with transformers, on a GPU if there is one.

    The defaults need about 50 GiB on the GPU and 45 GiB on the host. Give a CPU fewer of each.
    """
    on_gpu = torch.cuda.is_available()
    if not on_gpu and layers == LAYERS:
        raise click.ClickException("there is no GPU; on a CPU, try --layers 1 --tokens 1000")
    with torch.device("cuda" if on_gpu else "cpu"):
        config = LlamaConfig(**GEOMETRY, num_hidden_layers=layers)
        build: Callable[..., Any] = AutoModelForCausalLM.from_config
        model = build(config, dtype=torch.bfloat16).eval()
    dram = sum(tokens) * layers * LAYER_BYTES_A_TOKEN * 9 // 8 + (16 << 20)
    with start_node(dram) as node, ctxmem.connect(node.address, timeout=30) as client:
        await_pinned_arena(client, client.register(torch.empty(1, device=model.device)))
        store = DevicePrefixCache(client, config, model.device)
        rows = [compare(model, store, length, runs) for length in tokens]
    click.echo(markdown.table(["Tokens", "Prefill, s", "Reload, s", "Sooner by"], rows))
    click.echo(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, {layers} layers.")


if __name__ == "__main__":
    main()
