// Copies KV between an engine's pages and portable blocks (docs/portable.md).
#pragma once

#include "base/bytes.h"

namespace ctxmem::codec {

// The keys, or the values, of one head in one layer. In a block, each token's elements are
// adjacent. Strides and offsets are in bytes.
struct HeadSlice {
  int64_t address;  // in page 0
  int64_t page_stride;
  int64_t token_stride;
  int64_t element_stride;
  int64_t elements;  // of one token
  int64_t block_offset;
  int64_t block_token_stride;
};

struct BlockShape {
  int64_t bytes;
  int64_t tokens;
  int64_t element_bytes;  // 1, 2 or 4
};

// Block i corresponds to pages[i]. In a page, either a token's elements or an element's tokens are
// adjacent; in the second case, both counts are multiples of 16.
void repack(std::span<const HeadSlice> slices, std::span<const int64_t> pages, Bytes blocks,
            const BlockShape& shape, bool into_pages);

}  // namespace ctxmem::codec
