#include "codec/repack.h"

#include <array>
#include <cstring>

#include "base/check.h"

namespace ctxmem::codec {
namespace {

constexpr int64_t kVectorBytes = 16;

struct Rows {
  std::byte* first;
  int64_t stride;

  std::byte* at(int64_t row, int64_t offset = 0) const { return first + row * stride + offset; }
};

// Interleaving the two halves of a square, once for each bit of its side, transposes it. Compilers
// turn this loop into vector shuffles.
template <typename T>
void transpose_square(Rows from, Rows to) {
  constexpr int64_t kSide = kVectorBytes / sizeof(T);
  constexpr int64_t kHalf = kSide * kSide / 2;
  std::array<T, 2 * kHalf> square;
  for (int64_t row = 0; row < kSide; ++row) {
    std::memcpy(&square[row * kSide], from.at(row), kVectorBytes);
  }
#pragma GCC unroll 4
  for (int64_t done = 1; done < kSide; done *= 2) {
    std::array<T, 2 * kHalf> mixed;
#pragma GCC unroll 1
    for (int64_t i = 0; i < kHalf; ++i) {
      mixed[2 * i] = square[i];
      mixed[2 * i + 1] = square[kHalf + i];
    }
    square = mixed;
  }
  for (int64_t row = 0; row < kSide; ++row) {
    std::memcpy(to.at(row), &square[row * kSide], kVectorBytes);
  }
}

template <typename T>
void transpose(Rows from, Rows to, int64_t rows, int64_t columns) {
  constexpr int64_t kSize = sizeof(T);
  constexpr int64_t kSide = kVectorBytes / kSize;
  check(rows % kSide == 0 && columns % kSide == 0);
  for (int64_t row = 0; row < rows; row += kSide) {
    for (int64_t column = 0; column < columns; column += kSide) {
      transpose_square<T>({from.at(row, column * kSize), from.stride},
                          {to.at(column, row * kSize), to.stride});
    }
  }
}

void copy_slice(const HeadSlice& slice, std::byte* page, Rows block, const BlockShape& shape,
                bool into_pages) {
  if (slice.element_stride == shape.element_bytes) {
    const Rows tokens{page, slice.token_stride};
    const auto [from, to] = into_pages ? std::pair(block, tokens) : std::pair(tokens, block);
    for (int64_t token = 0; token < shape.tokens; ++token) {
      std::memcpy(to.at(token), from.at(token), slice.elements * shape.element_bytes);
    }
    return;
  }
  check(slice.token_stride == shape.element_bytes);
  const auto run = shape.element_bytes == 1   ? transpose<uint8_t>
                   : shape.element_bytes == 2 ? transpose<uint16_t>
                                              : transpose<uint32_t>;
  const Rows elements{page, slice.element_stride};
  if (into_pages) return run(block, elements, shape.tokens, slice.elements);
  run(elements, block, slice.elements, shape.tokens);
}

}  // namespace

void repack(std::span<const HeadSlice> slices, std::span<const int64_t> pages, Bytes blocks,
            const BlockShape& shape, bool into_pages) {
  check(pages.size() * shape.bytes <= blocks.size());
  std::byte* block = blocks.data();
  for (const int64_t page : pages) {
    for (const HeadSlice& slice : slices) {
      copy_slice(slice, pointer_at(slice.address + page * slice.page_stride),
                 {block + slice.block_offset, slice.block_token_stride}, shape, into_pages);
    }
    block += shape.bytes;
  }
}

}  // namespace ctxmem::codec
