#include "simulate/lru.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace ctxmem {

// A cached block belongs to the request that used it last. A later request takes blocks from the
// front of that request's chain and eviction takes them from the back, so each request keeps one
// range of depths, and the requests themselves are the order of eviction.
std::vector<int64_t> lru_hits(const Forest& forest, std::span<const int64_t> leaves,
                              std::span<const int64_t> engines, uint64_t capacity) {
  if (engines.size() != leaves.size()) throw std::invalid_argument("each request has one engine");
  std::vector<size_t> order(leaves.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t request) { return engines[request]; });

  struct Kept {
    uint64_t blocks = 0;
    uint64_t end = 0;  // the depth of the deepest
  };
  std::vector<Kept> kept(order.size());
  std::vector<int64_t> last_use(forest.size(), -1);
  std::vector<int64_t> hits(leaves.size());
  int64_t oldest = 0;  // earlier turns have lost all their blocks, or were another engine's
  uint64_t cached = 0;
  for (int64_t turn = 0; turn < std::ssize(order); ++turn) {
    const size_t request = order[turn];
    if (engines[request] != engines[order[oldest]]) {
      oldest = turn;
      cached = 0;
    }
    uint64_t length = 0;
    forest.walk_to_root(leaves[request], [&](int64_t) { ++length; });
    uint64_t depth = length;
    forest.walk_to_root(leaves[request], [&](int64_t block) {
      const int64_t owner = std::exchange(last_use[block], turn);
      if (depth-- > (owner >= oldest ? kept[owner].end : 0)) return;
      --kept[owner].blocks;
      ++hits[request];
    });
    kept[turn] = {length, length};
    cached += length - hits[request];
    while (cached > capacity) {
      const uint64_t going = std::min(kept[oldest].blocks, cached - capacity);
      kept[oldest].blocks -= going;
      kept[oldest].end -= going;
      cached -= going;
      if (cached > capacity) ++oldest;
    }
  }
  return hits;
}

}  // namespace ctxmem
