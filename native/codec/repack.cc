#include "codec/repack.h"

#include <cstring>
#include <utility>

#include "base/check.h"

namespace ctxmem::codec {
namespace {

constexpr int64_t kVectorBytes = 16;

struct Rows {
  std::byte* first;
  int64_t stride;

  std::byte* at(int64_t row, int64_t offset = 0) const { return first + row * stride + offset; }
};

template <typename T>
using Vector [[gnu::vector_size(kVectorBytes)]] = T;

// Takes elements from `a` and `b` in turn, starting at kFirst in both. It compiles to one shuffle.
template <typename T, size_t kFirst, size_t... kLane>
Vector<T> interleave(Vector<T> a, Vector<T> b, std::index_sequence<kLane...> /*lanes*/) {
  return Vector<T>{(kLane % 2 == 0 ? a : b)[kFirst + kLane / 2]...};
}

// Interleaving the two halves of a square, once for each bit of its side, transposes it.
template <typename T>
void transpose_square(Rows from, Rows to) {
  constexpr size_t kSide = kVectorBytes / sizeof(T);
  constexpr auto kLanes = std::make_index_sequence<kSide>();
  Vector<T> square[kSide];
  for (size_t row = 0; row < kSide; ++row) std::memcpy(&square[row], from.at(row), kVectorBytes);
  for (size_t done = 1; done < kSide; done *= 2) {
    Vector<T> mixed[kSide];
    for (size_t i = 0; i < kSide / 2; ++i) {
      mixed[2 * i] = interleave<T, 0>(square[i], square[kSide / 2 + i], kLanes);
      mixed[2 * i + 1] = interleave<T, kSide / 2>(square[i], square[kSide / 2 + i], kLanes);
    }
    for (size_t row = 0; row < kSide; ++row) square[row] = mixed[row];
  }
  for (size_t row = 0; row < kSide; ++row) std::memcpy(to.at(row), &square[row], kVectorBytes);
}

// It goes through the page in the order of its addresses, since the block is in the CPU's cache.
template <typename T>
void transpose(Rows page, Rows block, int64_t elements, int64_t tokens, bool into_page) {
  constexpr int64_t kSize = sizeof(T);
  constexpr int64_t kSide = kVectorBytes / kSize;
  check(elements % kSide == 0 && tokens % kSide == 0);
  for (int64_t element = 0; element < elements; element += kSide) {
    for (int64_t token = 0; token < tokens; token += kSide) {
      // The hardware does not predict this walk, so the next rows are asked for by hand.
      for (int64_t line = 0; line < kSide * kVectorBytes; line += 64) {
        __builtin_prefetch(page.at(element + kSide, token * kSize * kSide + line));
      }
      const Rows in_page{page.at(element, token * kSize), page.stride};
      const Rows in_block{block.at(token, element * kSize), block.stride};
      transpose_square<T>(into_page ? in_block : in_page, into_page ? in_page : in_block);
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
  run({page, slice.element_stride}, block, slice.elements, shape.tokens, into_pages);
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
