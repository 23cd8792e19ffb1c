// What the encoder and the decoder agree on.
#pragma once

#include <algorithm>

#include "codec/kernel.h"

namespace ctxmem::codec {

// A patch is one word: a value's index in its chunk, and above that the bits that packing lost.
constexpr unsigned kIndexBits = 11;
constexpr size_t kPatchBytes = sizeof(uint16_t);
constexpr size_t kChunkValues = size_t{1} << kIndexBits;
constexpr size_t kChunkBytes = kChunkValues * sizeof(uint16_t);

struct ChunkHeader {
  uint16_t patches;
  Bases bases;
};

// In place of `patches`: the values follow at once, as they are.
constexpr uint16_t kVerbatim = 0xffff;

// The size of the next chunk, or 0 once only the tail is left.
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

// Tiles are walked by columns, which the hardware's prefetcher does not follow.
inline void prefetch(ConstBytes bytes, size_t from, size_t size) {
  constexpr size_t kLine = 64;
  const size_t end = std::min(bytes.size(), from + size);
  for (size_t at = from; at < end; at += kLine) __builtin_prefetch(&bytes[at]);
}

}  // namespace ctxmem::codec
