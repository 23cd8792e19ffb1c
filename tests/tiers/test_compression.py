import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ctxmem import _native
from ctxmem._native import Codec, compress
from ctxmem.tiers.compression import choose

BF16 = _native.FloatFormat.BF16
each_codec = pytest.mark.parametrize("codec", list(Codec)[1:], ids=lambda codec: codec.name)


def decompress(codec, source, out):
    if not _native.decompress(codec, source, out):
        raise ValueError("refused")


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


def block_for(codec, size=1 << 18, seed=0):
    """Normally distributed values; for LZ4, which needs repeats, a few of them over and over."""
    values = np.random.default_rng(seed).standard_normal(size // 2 + 1, np.float32)
    if codec == Codec.FP16:
        return values.astype(np.float16).view(np.uint8)[:size]
    block = (values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)[:size]
    return np.resize(block[:500], size) if codec == Codec.LZ4 else block


def packed(codec, block):
    out = np.empty_like(block)
    size = compress(codec, block, out)
    assert size is not None
    return out[:size]


def unpacked(codec, stored, size):
    out = np.zeros(size, np.uint8)
    decompress(codec, stored, out)
    return out


def test_the_values_on_disk_stay():
    assert {c.name: c for c in Codec} == {"RAW": 0, "BF16": 1, "FP16": 2, "LZ4": 3, "ZSTD": 4}


@pytest.mark.parametrize(
    ("codec", "dtypes"),
    [
        (Codec.BF16, ["bfloat16", "bf16", "torch.bfloat16", "BF16"]),
        (Codec.FP16, ["float16", "fp16", "half", "torch.float16"]),
        (Codec.ZSTD, ["fp8", "float8_e4m3fn", "fp8_e5m2", "torch.float8_e4m3fnuz"]),
        (Codec.RAW, ["", "auto", "uint8", "float32", "nvfp4"]),
    ],
)
def test_auto_goes_by_dtype_and_other_settings_do_not(codec, dtypes):
    for dtype in dtypes:
        assert choose("auto", dtype) is codec
        fixed = [choose(setting, dtype) for setting in ("none", "lz4", "zstd")]
        assert fixed == [Codec.RAW, Codec.LZ4, Codec.ZSTD]


@each_codec
@pytest.mark.parametrize("size", [4096, 65537, 1_474_560])
def test_a_read_only_unaligned_block_comes_back(codec, size):
    block = np.frombuffer(b"x" + block_for(codec, size).tobytes(), np.uint8)[1:]
    stored = np.frombuffer(packed(codec, block).tobytes(), np.uint8)
    assert len(stored) <= 0.97 * size
    assert np.array_equal(unpacked(codec, stored, size), block)


@pytest.mark.parametrize("codec", Codec)
@pytest.mark.parametrize("size", [0, 1, 2, 5, 5000, 1 << 20])
def test_noise_is_turned_away(codec, size):
    assert compress(codec, noise(size), np.empty(size, np.uint8)) is None


@each_codec
def test_noise_is_only_sampled(codec):
    out = np.zeros(1 << 20, np.uint8)
    assert compress(codec, noise(len(out)), out) is None
    assert not out[8192:].any()


@each_codec
def test_a_noisy_start_does_not_hide_the_rest(codec):
    block = np.concatenate([noise(1 << 17), block_for(codec)])
    assert np.array_equal(unpacked(codec, packed(codec, block), len(block)), block)


@each_codec
def test_a_lucky_sample_is_not_enough(codec):
    block = noise(1 << 20)
    block[1 << 17 :][:8192] = block_for(codec, 8192)
    out = np.zeros_like(block)
    assert compress(codec, block, out) is None
    assert out[8192:].any()  # it went on from the sample to the whole block


@pytest.mark.parametrize("codec", Codec)
def test_wrong_lengths_raise(codec):
    block = block_for(codec)
    stored = block if codec == Codec.RAW else packed(codec, block)
    assert np.array_equal(unpacked(codec, stored, len(block)), block)
    for size in (0, len(block) - 1, len(block) + 1):
        with pytest.raises(ValueError):
            unpacked(codec, stored, size)
    for bad in (stored[:0], stored[:3], stored[:-1], np.append(stored, noise(1)), noise(9999)):
        with pytest.raises(ValueError):
            unpacked(codec, bad, len(block))


def test_an_unknown_codec_raises():
    with pytest.raises(ValueError):
        unpacked(99, noise(10), 10)


@each_codec
def test_damage_raises_only_value_error_and_stays_in_bounds(codec):
    size = 20_000
    stored, room = packed(codec, block_for(codec, size)), np.zeros(size + 128, np.uint8)
    random, rejected = np.random.default_rng(1), 0
    for count in range(1, 300):
        bad = stored.copy()
        bad[random.integers(len(bad), size=count)] = noise(count, count)
        try:
            decompress(codec, bad, room[64:-64])
        except ValueError:
            rejected += 1
    assert rejected
    assert not room[:64].any() and not room[-64:].any()


@each_codec
def test_threads_do_not_disturb_each_other(codec):
    def round_trips(seed):
        block = block_for(codec, seed=seed)
        copies = (unpacked(codec, packed(codec, block), len(block)) for _ in range(20))
        return all(np.array_equal(copy, block) for copy in copies)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(round_trips, range(4)))


@each_codec
@pytest.mark.parametrize("call", [compress, decompress])
def test_the_gil_is_released(codec, call):
    block = block_for(codec, 60_000)  # too short to be sampled: one native call
    source, out = block if call is compress else packed(codec, block), np.empty_like(block)
    go, ran = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: go.wait() and ran.set())
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that the other thread runs only if the call lets it
    try:
        other.start()
        go.set()
        for _ in range(20_000):
            call(codec, source, out)
            if released := ran.is_set():
                break
    finally:
        sys.setswitchinterval(interval)
        other.join()
    assert released


@pytest.mark.parametrize("kernel", _native.codec_kernels())
def test_native_calls_take_any_contiguous_buffer(kernel):
    block = block_for(Codec.BF16)
    stored, back = bytearray(len(block)), np.zeros((4, len(block) // 8), np.uint16)
    size = _native.encode(BF16, block.tobytes(), stored, kernel)
    assert _native.decode(BF16, memoryview(stored)[:size], back, kernel)
    assert back.tobytes() == block.tobytes()


def test_native_calls_refuse_what_they_cannot_use():
    block = block_for(Codec.BF16)
    with pytest.raises(ValueError, match="contiguous"):
        _native.encode(BF16, block[::2], np.empty_like(block))
    with pytest.raises(BufferError):
        _native.encode(BF16, block, bytes(len(block)))
    with pytest.raises(ValueError, match="kernel"):
        _native.encode(BF16, block, np.empty_like(block), "mmx")
