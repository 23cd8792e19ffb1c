// The exponent codec, for 16-bit floats. This comment specifies its stream, which is a public
// format.
//
// Most values lie within eight exponents of their largest neighbour. The codec keeps the low K bits
// of each value's offset in that window, and lists the values outside it as patches. K is 11 for
// bf16 and 14 for fp16. A word is an unsigned little-endian 16-bit integer, and arithmetic is
// modulo 2^16.
//
// The stream holds no length, version or checksum. The record or packed block around it gives the
// codec and the decoded length.
//
// The input is cut into tiles of 1,024 bytes, and each four tiles form a chunk. The last chunk may
// have one to three tiles. The stream is the chunks in order, followed by the remaining 0 to 1,023
// bytes unchanged. A chunk of T tiles is either verbatim or packed. A verbatim chunk is the word
// 0xffff followed by the 1024 T bytes of input. A packed chunk has these fields:
//
//   Bytes   Field
//   2       P, the number of patches, which is at most 32 T (16 - K) - 8
//   16      Eight bases, a word each
//   64 K T  The packed tiles
//   2 P     The patches, a word each
//
// A tile is 16 rows of 32 words, row after row. A word's rank is the word rotated left by one bit,
// and its offset in row r is rank - base[r mod 8]. In each column, the low K bits of the 16 offsets
// are joined into one number with row 0 lowest, which is then cut into K words, lowest first. Word
// w of column c is word 32 w + c of the packed tile. To decode a value, add the base to its K bits
// and rotate right by one.
//
// A value whose offset is 2^K or more is decoded with wrong bits 14 to K - 1, so it has a patch.
// Bits 10 to 0 of the patch are the value's index in the chunk, and bits 15 to 11 are a number that
// replaces the wrong bits. Patches are applied in order.
//
// The decoder rejects a stream that ends early or has bytes left over, a P above its limit, an
// index outside the chunk, and a replacement that does not fit in 16 - K bits. It does not depend
// on how the encoder chooses the bases or orders the patches; encode.cc describes those choices.
#pragma once

#include <optional>

#include "codec/kernel.h"

namespace ctxmem::codec {

// Both functions accept any length and alignment. `source` and `out` must not overlap.

// Returns the encoded size, or nothing if `out` is too short for it.
std::optional<size_t> encode(Format format, ConstBytes source, Bytes out,
                             const Kernel& kernel = kernels().back());

// Returns false unless `source` is well formed and fills `out` exactly. Safe on any input.
[[nodiscard]] bool decode(Format format, ConstBytes source, Bytes out,
                          const Kernel& kernel = kernels().back());

}  // namespace ctxmem::codec
