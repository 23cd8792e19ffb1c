#include "simulate/optimum.h"

#include <algorithm>
#include <map>
#include <utility>

namespace ctxmem {

// A block is next used no later than its child, so the blocks kept for a request always form a
// prefix of it. It is therefore enough to count kept blocks by the request that next uses them.
uint64_t optimum(const Forest& forest, std::span<const int32_t> leaves, uint64_t capacity) {
  struct Run {
    size_t request;
    size_t next_use;
    uint64_t blocks;
  };
  const size_t never = leaves.size();
  std::vector<Run> runs;  // in reverse order of requests
  std::vector<size_t> next_use(forest.size(), never);
  for (size_t request = leaves.size(); request-- > 0;) {
    forest.walk_to_root(leaves[request], [&](int64_t block) {
      const size_t next = std::exchange(next_use[block], request);
      if (next == never) return;
      if (runs.empty() || runs.back().request != request || runs.back().next_use != next) {
        runs.push_back({request, next, 0});
      }
      ++runs.back().blocks;
    });
  }

  std::map<size_t, uint64_t> kept_for;
  uint64_t kept = 0;
  uint64_t hits = 0;
  for (size_t request = 0; request < leaves.size(); ++request) {
    if (const auto found = kept_for.extract(request)) {
      hits += found.mapped();
      kept -= found.mapped();
    }
    for (; !runs.empty() && runs.back().request == request; runs.pop_back()) {
      kept_for[runs.back().next_use] += runs.back().blocks;
      kept += runs.back().blocks;
    }
    while (kept > capacity) {
      const auto farthest = std::prev(kept_for.end());
      const uint64_t going = std::min(farthest->second, kept - capacity);
      kept -= going;
      farthest->second -= going;
      if (farthest->second == 0) kept_for.erase(farthest);
    }
  }
  return hits;
}

}  // namespace ctxmem
