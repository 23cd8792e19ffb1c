"""The sizes that `ctxmem plan` works out, against the caches that vLLM allocates."""

import json
import math

import pytest

from ctxmem.workload.plan.shape import read_shape
from tests.engines.vllm.full_size import CONFIGS


@pytest.fixture(scope="module")
def vllm(launcher):
    with launcher.fork() as process:
        yield process


def sizes(groups, tp):
    """Adds up vLLM's groups as a Shape does. Also returns the bytes of one whole window."""
    by_token = [group for group in groups if group["kind"] != "recurrent"]
    step = math.lcm(*(group["tokens"] for group in by_token))
    stored = dict.fromkeys(("full", "window", "recurrent"), 0)
    blocks = in_gpus = window = 0
    for group in groups:
        shards, tokens = tp // group["replicas"], group["tokens"]
        if group["kind"] == "recurrent":
            stored["recurrent"] += shards * group["bytes"]
            continue
        needed = group["window"] if group["kind"] == "window" else step
        # Of a window shorter than a step, the connector stores only the blocks at the step's end.
        kept = math.ceil(min(needed, step) / tokens)
        blocks += shards * kept
        stored[group["kind"]] += shards * kept * group["bytes"] / step
        in_gpus += tp * kept * group["bytes"] / step
        if group["kind"] == "window":
            window += shards * group["bytes"] * needed / tokens
    found = {
        "full_bytes": math.ceil(stored["full"]),
        "window_bytes": math.ceil(stored["window"]),
        "state_bytes": stored["recurrent"],
        "gpu_token_bytes": math.ceil(in_gpus),
    }
    return found | ({"block_tokens": step, "stored_shards": blocks} if by_token else {}), window


def check(vllm, folder, kv_dtype, tp):
    expected, window = sizes(vllm.call("allocations.of", folder, kv_dtype, tp), tp)
    shape = read_shape(str(folder), kv_dtype, tp)
    assert {name: getattr(shape, name) for name in expected} == expected
    assert shape.window_bytes * shape.window_tokens == pytest.approx(window, abs=shape.block_tokens)
    return shape


@pytest.mark.parametrize(("kv_dtype", "tp"), [(None, 1), ("fp8", 8)])
@pytest.mark.parametrize("family", CONFIGS)
def test_the_sizes_are_those_that_vllm_allocates(vllm, tmp_path, family, kv_dtype, tp):
    (folder := tmp_path / family).mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIGS[family]))
    shape = check(vllm, folder, kv_dtype, tp)
    assert tp > 1 or not shape.warnings


def test_a_checkpoint_may_declare_its_kv_in_a_file_of_its_own(vllm, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["llama"]))
    declared = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["*"]}
    written = {"producer": {"name": "modelopt"}, "quantization": declared}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(written))
    assert check(vllm, tmp_path, None, 2).kv_dtype == "fp8"
