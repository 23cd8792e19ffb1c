// The chunk format, which the encoder and the decoder share.
#pragma once

#include <algorithm>

#include "codec/kernel.h"

namespace ctxmem::codec {

// A patch restores a value that packing truncated. It is one word: the value's index in its chunk
// in the low bits, and the lost bits above them.
constexpr unsigned kIndexBits = 11;
constexpr size_t kPatchBytes = sizeof(uint16_t);
constexpr size_t kChunkValues = size_t{1} << kIndexBits;
constexpr size_t kChunkBytes = kChunkValues * sizeof(uint16_t);

struct ChunkHeader {
  uint16_t patches;
  Bases bases;
};

// This value in place of `patches` marks a chunk whose values follow unpacked, with no bases.
constexpr uint16_t kVerbatim = 0xffff;

// Returns the size of the next chunk, or 0 once less than a tile is left.
constexpr size_t chunk_bytes(size_t left) {
  return std::min<size_t>(kChunkBytes, round_down(left, kTileBytes));
}

constexpr size_t packed_bytes(Format format, size_t chunk) {
  return chunk / kTileBytes * packed_tile_bytes(format);
}

// With more patches, a chunk would be larger than it is verbatim.
constexpr size_t max_patches(Format format, size_t chunk) {
  return (chunk - packed_bytes(format, chunk) - sizeof(Bases)) / kPatchBytes;
}

// Prefetches by hand, since the hardware does not predict a walk through a tile by columns.
inline void prefetch(ConstBytes bytes, size_t from, size_t size) {
  constexpr size_t kLine = 64;
  const size_t end = std::min(bytes.size(), from + size);
  for (size_t at = from; at < end; at += kLine) __builtin_prefetch(&bytes[at]);
}

}  // namespace ctxmem::codec
