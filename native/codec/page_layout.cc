#include "codec/page_layout.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "base/check.h"
#include "base/copy.h"

namespace ctxmem::codec {
namespace {

constexpr int64_t kVectorBytes = 16;
constexpr int64_t kLineBytes = 64;
constexpr int64_t kStripTokens = 256;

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

// Calls visit(T{}) with an unsigned type as wide as the slice's elements, whose tokens are
// adjacent.
void with_transposed_type(const HeadSlice& slice, auto visit) {
  check(slice.token_stride == slice.element_bytes && slice.tokens % kVectorBytes == 0 &&
        slice.elements % kVectorBytes == 0);
  if (slice.element_bytes == 1) return visit(uint8_t{});
  if (slice.element_bytes == 2) return visit(uint16_t{});
  visit(uint32_t{});
}

// It goes through the page in the order of its addresses, since that comes from memory.
template <typename T>
void transpose_from_page(Rows page, Rows block, int64_t elements, int64_t tokens) {
  constexpr int64_t kSize = sizeof(T);
  constexpr int64_t kSide = kVectorBytes / kSize;
  for (int64_t element = 0; element < elements; element += kSide) {
    for (int64_t token = 0; token < tokens; token += kSide) {
      // The hardware does not predict this walk, so the next rows are asked for by hand.
      for (int64_t line = 0; line < kSide * kVectorBytes; line += kLineBytes) {
        __builtin_prefetch(page.at(element + kSide, token * kSize * kSide + line));
      }
      transpose_square<T>({page.at(element, token * kSize), page.stride},
                          {block.at(token, element * kSize), block.stride});
    }
  }
}

// Writes a page with streaming stores, which spare its lines from being read first. A transpose
// reads the block in an order that the hardware does not predict. So for each byte that it writes,
// it prefetches one of the following heads.
class PageWriter {
 public:
  explicit PageWriter(const std::byte* second_head) : ahead_(address_of(second_head)) {}

  void copy(Rows block, Rows page, int64_t tokens, int64_t bytes) {
    for (int64_t token = 0; token < tokens; ++token) {
      prefetch(bytes);
      copier_.copy(page.at(token), block.at(token), bytes, true);
    }
  }

  // A streaming store must write whole lines, so the squares are first put together in a strip.
  template <typename T>
  void transpose(Rows block, Rows page, int64_t elements, int64_t tokens) {
    constexpr int64_t kSize = sizeof(T);
    constexpr int64_t kSide = kVectorBytes / kSize;
    for (int64_t first = 0; first < tokens; first += kStripTokens) {
      const int64_t count = std::min(kStripTokens, tokens - first);
      const Rows strip{strip_.data(), count * kSize};
      for (int64_t element = 0; element < elements; element += kSide) {
        for (int64_t token = 0; token < count; token += kSide) {
          prefetch(kSide * kVectorBytes);
          transpose_square<T>({block.at(first + token, element * kSize), block.stride},
                              {strip.at(0, token * kSize), strip.stride});
        }
        const int64_t rows_at_once = page.stride == strip.stride ? kSide : 1;
        for (int64_t row = 0; row < kSide; row += rows_at_once) {
          copier_.copy(page.at(element + row, first * kSize), strip.at(row),
                       rows_at_once * strip.stride, true);
        }
      }
    }
  }

 private:
  void prefetch(int64_t bytes) {
    for (int64_t line = 0; line < bytes; line += kLineBytes) {
      __builtin_prefetch(pointer_at(ahead_ + line), 0, 2);  // into the second level
    }
    ahead_ += bytes;
  }

  alignas(kLineBytes) std::array<std::byte, kVectorBytes * kStripTokens> strip_{};
  uintptr_t ahead_;
  Copier copier_;
};

std::byte* start_in(const HeadSlice& slice, int64_t page) {
  return pointer_at(slice.address + page * slice.page_stride);
}

Rows rows_in(const HeadSlice& slice, ConstBytes block) {
  const int64_t last_token = slice.block_offset + (slice.tokens - 1) * slice.block_token_stride;
  check(last_token + slice.elements * slice.element_bytes <= std::ssize(block));
  return {pointer_at(address_of(block.data()) + slice.block_offset), slice.block_token_stride};
}

}  // namespace

void block_to_page(ConstBytes block, std::span<const HeadSlice> slices, int64_t page) {
  PageWriter writer(block.data() + slices.front().tokens * slices.front().block_token_stride);
  for (const HeadSlice& slice : slices) {
    const Rows from = rows_in(slice, block);
    if (slice.element_stride == slice.element_bytes) {
      writer.copy(from, {start_in(slice, page), slice.token_stride}, slice.tokens,
                  slice.elements * slice.element_bytes);
      continue;
    }
    with_transposed_type(slice, [&]<typename T>(T /*element*/) {
      writer.transpose<T>(from, {start_in(slice, page), slice.element_stride}, slice.elements,
                          slice.tokens);
    });
  }
}

void page_to_block(std::span<const HeadSlice> slices, int64_t page, Bytes block) {
  for (const HeadSlice& slice : slices) {
    const Rows to = rows_in(slice, block);
    if (slice.element_stride == slice.element_bytes) {
      const Rows from{start_in(slice, page), slice.token_stride};
      for (int64_t token = 0; token < slice.tokens; ++token) {
        std::memcpy(to.at(token), from.at(token), slice.elements * slice.element_bytes);
      }
      continue;
    }
    with_transposed_type(slice, [&]<typename T>(T /*element*/) {
      transpose_from_page<T>({start_in(slice, page), slice.element_stride}, to, slice.elements,
                             slice.tokens);
    });
  }
}

}  // namespace ctxmem::codec
