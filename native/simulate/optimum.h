#pragma once

#include "simulate/forest.h"

namespace ctxmem {

// The blocks that hit in a cache that knows the future: Belady's rule, deepest block first.
uint64_t optimum(const Forest& forest, std::span<const int32_t> leaves, uint64_t capacity);

}  // namespace ctxmem
