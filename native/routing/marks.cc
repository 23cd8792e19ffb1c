#include "routing/marks.h"

namespace ctxmem {
namespace {

constexpr size_t kFirstAnchor = 256;
constexpr size_t kStride = 4;  // from one level of samples, and one anchor, to the next
constexpr size_t kSamplesPerLevel = 64;

// For each power of kStride, the last `per_level` keys that end a multiple of it.
std::vector<size_t> by_level(size_t length, size_t anchor, size_t per_level) {
  std::vector<size_t> positions;
  for (size_t step = 1; step <= length; step *= kStride) {
    const size_t last = length / step;
    for (size_t multiple = last; multiple + per_level > last && multiple > 0; --multiple) {
      const size_t position = multiple * step - 1;
      if (position <= anchor) break;
      if (positions.empty() || position < positions.back()) positions.push_back(position);
    }
  }
  positions.push_back(anchor);
  return positions;
}

}  // namespace

std::vector<Mark> marks_of(Keys keys) {
  std::vector<Mark> all(keys.size());
  std::ranges::transform(keys, all.begin(), mark_of);
  return all;
}

size_t marks::anchor_of(size_t length) {
  size_t anchor = 0;
  for (size_t next = kFirstAnchor; next < length; next *= kStride) anchor = next;
  return anchor;
}

std::vector<size_t> marks::samples(size_t length, size_t anchor) {
  return by_level(length, anchor, kSamplesPerLevel);
}

std::vector<size_t> marks::tips(size_t length, size_t anchor) {
  return by_level(length, anchor, 2);
}

uint64_t marks::score(NodeId node, Mark anchor) {
  return fold_multiply(fold_multiply(anchor, kGoldenRatio) ^ node, kGoldenRatio);
}

}  // namespace ctxmem
