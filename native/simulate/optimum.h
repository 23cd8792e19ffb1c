#pragma once

#include "simulate/forest.h"

namespace ctxmem {

// Returns how many blocks hit under Belady's offline-optimal eviction, deepest block first.
uint64_t optimum(const Forest& forest, std::span<const int32_t> leaves, uint64_t capacity);

}  // namespace ctxmem
