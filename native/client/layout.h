#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "codec/kernel.h"
#include "codec/page_layout.h"

namespace ctxmem {

// Where a call's blocks lie in the caller's memory: block i is page index[i] of each part in turn.
struct Layout {
  struct Part {
    uintptr_t base;
    int64_t stride;
    size_t page_bytes;
  };

  std::vector<Part> parts;
  std::vector<int64_t> index;  // empty: 0, 1, 2, ...
  bool on_gpu = false;         // The CPU must not touch it.
  // Set if the node holds these blocks packed. Puts encode them in this format.
  std::optional<codec::Format> packing = {};
  // If there are any, they say where a block's bytes lie, and the one part gives only its size.
  std::vector<codec::HeadSlice> slices = {};

  // Blocks that lie one after another in host memory.
  static Layout strided(const std::byte* start, size_t block_bytes,
                        std::optional<codec::Format> packing = {}) {
    const Part whole{address_of(start), static_cast<int64_t>(block_bytes), block_bytes};
    return {{whole}, {}, false, packing};
  }

  int64_t page(size_t block) const {
    return index.empty() ? static_cast<int64_t>(block) : index[block];
  }
  size_t block_bytes() const {
    size_t bytes = 0;
    for (const Part& part : parts) bytes += part.page_bytes;
    return bytes;
  }

  // Calls visit(Bytes) on each range of the block's first `size` bytes.
  template <typename Visit>
  void for_each_range(size_t block, size_t size, Visit visit) const {
    const int64_t number = page(block);
    for (auto part = parts.begin(); size > 0 && part != parts.end(); ++part) {
      const size_t length = std::min(size, part->page_bytes);
      visit(Bytes(pointer_at(part->base + number * part->stride), length));
      size -= length;
    }
  }

  // The first sizes[i] bytes of each block first + i, in order.
  std::vector<Bytes> ranges(size_t first, std::span<const uint32_t> sizes) const {
    std::vector<Bytes> all;
    for (size_t i = 0; i < sizes.size(); ++i) {
      for_each_range(first + i, sizes[i], [&](Bytes range) {
        if (!range.empty()) all.push_back(range);
      });
    }
    return all;
  }

  std::byte* start(size_t block) const {
    std::byte* start = nullptr;
    for_each_range(block, 1, [&](Bytes range) { start = range.data(); });
    return start;
  }
};

}  // namespace ctxmem
