"""The two Triton kernels, which copy and decode between pinned host memory and a GPU's pages.

Each is given a table in pinned host memory, and each thread block does one row of it. A row has
four 64-bit fields: a source address, a target address, a shape, and a flag for malformed input.
So one launch serves any number of blocks and parts, and needs no memory on the GPU.
"""

import triton
import triton.language as tl


@triton.jit
def _copy_items(source, target, count, STEP: tl.constexpr):
    done = 0
    while done < count:
        at = done + tl.arange(0, STEP)
        tl.store(target + at, tl.load(source + at, mask=at < count), mask=at < count)
        done += STEP


@triton.jit(do_not_specialize=["table"])
def copy(table: tl.int64):
    """The shape is the number of bytes."""
    row = table.to(tl.pointer_type(tl.int64)) + tl.program_id(0).to(tl.int64) * 4
    source, target, size = tl.load(row), tl.load(row + 1), tl.load(row + 2)
    if ((source | target | size) & 7) == 0:
        wide_source = source.to(tl.pointer_type(tl.int64))
        _copy_items(wide_source, target.to(tl.pointer_type(tl.int64)), size // 8, 2048)
    else:
        narrow_source = source.to(tl.pointer_type(tl.int8))
        _copy_items(narrow_source, target.to(tl.pointer_type(tl.int8)), size, 4096)


@triton.jit
def _word(words, at, mask):
    return tl.load(words + at, mask=mask, other=0).to(tl.int32) & 0xFFFF


@triton.jit
def _unpack(words, index, bits, mask):
    """The values at those places of a packed chunk, before its patches."""
    row = index // 32 % 16
    shift = row * bits % 16
    at = 9 + (index // 512 * bits + row * bits // 16) * 32 + index % 32
    high = _word(words, at + 32, mask & (shift + bits > 16))
    offset = ((_word(words, at, mask) >> shift) | (high << (16 - shift))) & ((1 << bits) - 1)
    rank = (offset + _word(words, 1 + row % 8, mask)) & 0xFFFF
    return ((rank >> 1) | (rank << 15)) & 0xFFFF


@triton.jit(do_not_specialize=["table"])
def decode(table: tl.int64):
    """Decodes a range of one chunk of the codec in native/codec/codec.h.

    The target is where the chunk's first byte would go. From its lowest bits on, the shape holds
    the range's first byte, its end and the chunk's stored size in 16 bits each, and then the tiles
    and the format's bits in 8 each. Only the shape decides what is read and written.
    """
    row = table.to(tl.pointer_type(tl.int64)) + tl.program_id(0).to(tl.int64) * 4
    words = tl.load(row).to(tl.pointer_type(tl.int16))
    values = tl.load(row + 1).to(tl.pointer_type(tl.int16))
    shape = tl.load(row + 2)
    first = (shape & 0xFFFF).to(tl.int32) // 2
    end = ((shape >> 16) & 0xFFFF).to(tl.int32) // 2
    stored_words = ((shape >> 32) & 0xFFFF).to(tl.int32) // 2
    tiles = ((shape >> 48) & 0xFF).to(tl.int32)
    bits = (shape >> 56).to(tl.int32)

    index = tl.arange(0, 2048)
    wanted = (index >= first) & (index < end)
    head = tl.load(words).to(tl.int32) & 0xFFFF
    patches_at = 9 + tiles * bits * 32
    patches = stored_words - patches_at
    if (head == 0xFFFF) & (stored_words == 1 + tiles * 512):
        tl.store(values + index, tl.load(words + 1 + index, mask=wanted), mask=wanted)
    elif head != patches:
        tl.store(row + 3, 1)
    else:
        tl.store(values + index, _unpack(words, index, bits, wanted).to(tl.int16), mask=wanted)
        tl.debug_barrier()  # A patch overwrites what another thread has stored.
        done = 0
        while done < patches:
            number = done + tl.arange(0, 128)
            patch = _word(words, patches_at + number, number < patches)
            place, lost = patch & 2047, (patch >> 11) << (bits - 1)
            sound = (place < tiles * 512) & (lost <= 0x7FFF)
            tl.store(row + 3 + 0 * number, 1, mask=(number < patches) & ~sound)
            ours = (number < patches) & sound & (place >= first) & (place < end)
            kept = _unpack(words, place, bits, ours) & (0x8000 | ((1 << (bits - 1)) - 1))
            tl.store(values + place, (kept | lost).to(tl.int16), mask=ours)
            done += 128


@triton.jit
def store_own_address(word):
    tl.store(word, word.to(tl.int64))
