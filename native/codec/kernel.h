#pragma once

#include <array>
#include <cstring>
#include <string_view>

#include "base/bytes.h"

namespace ctxmem::codec {

// The number of bits that are kept of each value: its sign, its mantissa and 3 of its exponent.
enum class Format : unsigned { kBf16 = 11, kFp16 = 14 };

constexpr unsigned bits_of(Format format) { return static_cast<unsigned>(format); }

// A tile is 16 rows of 32 values. Each column is packed by itself, so that no bit ever crosses
// a vector's lanes and every vector width writes the same bytes.
constexpr size_t kRows = 16;
constexpr size_t kColumns = 32;
constexpr size_t kRowBytes = kColumns * sizeof(uint16_t);
constexpr size_t kTileBytes = kRows * kRowBytes;

// Row r uses base r % kBases. Layouts that interleave keys and values mix two scales, which one
// base would fit badly.
constexpr size_t kBases = 8;
using Bases = std::array<uint16_t, kBases>;

constexpr size_t packed_tile_bytes(Format format) { return bits_of(format) * kRowBytes; }

inline uint16_t load_word(const std::byte* words, size_t index) {
  uint16_t word = 0;
  std::memcpy(&word, words + index * sizeof word, sizeof word);
  return word;
}

inline void store_word(std::byte* words, size_t index, uint16_t word) {
  std::memcpy(words + index * sizeof word, &word, sizeof word);
}

// A value's rank is rotl(value, 1), which orders by magnitude. Its offset is its rank less its
// row's base, and packing keeps the offset's low bits.
struct Kernel {
  std::string_view name;
  // Returns, for each base, the highest rank in the rows that use it.
  Bases (*peaks)(ConstBytes tiles);
  // `outliers` gets a word for each column, with a bit for each row whose offset did not fit.
  void (*pack)(Format, const Bases& bases, const std::byte* tile, std::byte* packed,
               std::byte* outliers);
  void (*unpack)(Format, const Bases& bases, const std::byte* packed, std::byte* tile);
};

extern const Kernel kScalar;

// Returns the kernels that this CPU can run, from kScalar to the fastest.
std::span<const Kernel> kernels();

}  // namespace ctxmem::codec
