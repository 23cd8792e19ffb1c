// Copies KV between an engine's pages and portable blocks (docs/portable.md).
#pragma once

#include "base/bytes.h"

namespace ctxmem::codec {

// The keys, or the values, of one head in one layer. In a block, each token's elements are
// adjacent. In a page, either a token's elements or an element's tokens are; in the second case,
// both counts are multiples of 16. Strides and offsets are in bytes.
struct HeadSlice {
  int64_t address;  // in page 0
  int64_t page_stride;
  int64_t token_stride;
  int64_t element_stride;
  int64_t tokens;
  int64_t elements;       // of one token
  int64_t element_bytes;  // 1, 2 or 4
  int64_t block_offset;
  int64_t block_token_stride;
};

// The slices are in the block's order, and cover it.
void block_to_page(ConstBytes block, std::span<const HeadSlice> slices, int64_t page);
void page_to_block(std::span<const HeadSlice> slices, int64_t page, Bytes block);

}  // namespace ctxmem::codec
