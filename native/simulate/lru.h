#pragma once

#include "simulate/forest.h"

namespace ctxmem {

// Plays each request against its engine's prefix cache, and returns how many of its blocks hit.
// Each cache holds `capacity` blocks, and evicts the least recently used, deepest block first.
std::vector<int64_t> lru_hits(const Forest& forest, std::span<const int64_t> leaves,
                              std::span<const int64_t> engines, uint64_t capacity);

}  // namespace ctxmem
