// The reference for the vector kernels, with which it shares no code.

#include <algorithm>

#include "codec/kernel.h"

namespace ctxmem::codec {
namespace {

Bases peaks(ConstBytes tiles) {
  Bases highest{};
  for (size_t index = 0; index < tiles.size() / sizeof(uint16_t); ++index) {
    uint16_t& peak = highest[index / kColumns % kBases];
    peak = std::max(peak, std::rotl(load_word(tiles.data(), index), 1));
  }
  return highest;
}

void pack(Format format, const Bases& bases, const std::byte* tile, std::byte* packed,
          std::byte* outliers) {
  const unsigned bits = bits_of(format);
  for (size_t column = 0; column < kColumns; ++column) {
    uint32_t pending = 0;
    unsigned held = 0;
    size_t next = column;
    uint16_t flags = 0;
    for (size_t row = 0; row < kRows; ++row) {
      const uint16_t offset =
          std::rotl(load_word(tile, row * kColumns + column), 1) - bases[row % kBases];
      flags |= static_cast<unsigned>(offset >> bits != 0) << row;
      pending |= (offset & ((1U << bits) - 1)) << held;
      held += bits;
      if (held >= 16) {
        store_word(packed, next, pending);
        next += kColumns;
        pending >>= 16;
        held -= 16;
      }
    }
    store_word(outliers, column, flags);
  }
}

void unpack(Format format, const Bases& bases, const std::byte* packed, std::byte* tile) {
  const unsigned bits = bits_of(format);
  for (size_t column = 0; column < kColumns; ++column) {
    uint32_t pending = 0;
    unsigned held = 0;
    size_t next = column;
    for (size_t row = 0; row < kRows; ++row) {
      if (held < bits) {
        pending |= uint32_t{load_word(packed, next)} << held;
        next += kColumns;
        held += 16;
      }
      const uint16_t rank = (pending & ((1U << bits) - 1)) + bases[row % kBases];
      store_word(tile, row * kColumns + column, std::rotr(rank, 1));
      pending >>= bits;
      held -= bits;
    }
  }
}

}  // namespace

constinit const Kernel kScalar{"scalar", peaks, pack, unpack};

}  // namespace ctxmem::codec
