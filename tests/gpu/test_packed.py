"""The kernel that decodes packed blocks, against the scalar codec."""

import struct

import numpy as np
import pytest
import torch

import ctxmem
from ctxmem import _native
from tests.client.test_packed import packed_cache, raw_view
from tests.support import POISON, new_keys
from tests.support.kv import like_kv

BLOCK = 4096 * 3 + 1024 * 2 + 500


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("widths", [[BLOCK], [5000, 10, BLOCK - 5010], [4097, BLOCK - 4097]])
def test_packed_blocks_go_there_and_back(gpu, client, dtype, widths):
    cache, keys, blocks = (
        packed_cache(client, BLOCK, dtype),
        new_keys(3),
        like_kv(0, (3, BLOCK), dtype),
    )
    noise = np.random.default_rng(0).integers(256, size=BLOCK, dtype=np.uint8)
    blocks[1, 4096:8192], blocks[2] = noise[:4096], noise
    source = gpu.tensor(torch.from_numpy(blocks.copy()))
    assert cache.put(keys, source).ok.all()
    parts = [gpu.poisoned(4, width) for width in widths]
    result = cache.get(keys, ctxmem.Pages(parts, [3, 0, 1]))
    assert result.ok.all() and (result.sizes == BLOCK).all()
    rows = np.hstack([gpu.read(part) for part in parts])
    assert np.array_equal(rows[[3, 0, 1]], blocks) and (rows[2] == POISON).all()


@pytest.mark.parametrize("span", [(0, 2), (4000, 4200), (8192, 12288), (12000, BLOCK), (7, 5000)])
def test_a_span_is_decoded_alone(gpu, client, span):
    cache, keys, blocks = packed_cache(client, BLOCK), new_keys(2), like_kv(1, (2, BLOCK))
    assert cache.put(keys, blocks).ok.all()
    buffer = gpu.poisoned(3, span[1] - span[0])
    assert cache.get(keys, buffer, span=span).ok.all()
    assert np.array_equal(gpu.read(buffer)[:2], blocks[:, slice(*span)])
    assert (gpu.read(buffer)[2] == POISON).all()


@pytest.mark.parametrize("form", _native.FloatFormat)
def test_the_kernel_and_the_scalar_codec_agree_on_any_stream(gpu, client, form):
    """Streams are sound, damaged or made up. Both decoders give the same bits, or both refuse."""
    random, size, count = np.random.default_rng(form.value), 3072, 60
    cache, keys = packed_cache(client, size), new_keys(count)
    stored, sizes, expected = np.zeros((count, size + 16), np.uint8), [], []
    for number, block in enumerate(stored):
        stream, dtype = np.zeros(size, np.uint8), "float16" if form.value == 14 else "bfloat16"
        stream = stream[: _native.encode(form, like_kv(number, size, dtype), stream, "scalar")]
        words, first_patch = stream.view(np.uint16), 9 + 3 * form.value * 32
        if number % 4 == 1:
            words[1:first_patch] = random.integers(1 << 16, size=first_patch - 1)
        elif number % 4 == 2 and len(words) > first_patch:
            words[-1] ^= 1 << random.integers(9, 16)
        elif number % 8 == 3:
            words[0] ^= 1 << random.integers(16)
        head = struct.pack("<4sIIIII", b"CXP1", form.value, size, 0, 0, len(stream))
        sizes.append(len(head) + len(stream))
        block[: sizes[-1]] = np.frombuffer(head + stream.tobytes(), np.uint8)
        out = np.zeros(size, np.uint8)
        expected.append(out if _native.decode(form, stream, out, "scalar") else None)
    assert raw_view(client, cache).put(keys, stored, sizes=sizes).ok.all()

    buffer = gpu.poisoned(count, size)
    result, decoded = cache.get(keys, buffer), gpu.read(buffer)
    assert result.ok.tolist() == [block is not None for block in expected]
    assert 5 < result.ok.sum() < count - 5
    assert all(np.array_equal(decoded[n], expected[n]) for n in np.flatnonzero(result.ok))
