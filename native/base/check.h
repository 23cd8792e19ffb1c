#pragma once

#include <cstdio>
#include <cstdlib>
#include <source_location>

namespace ctxmem {

// For our own bugs only, and on in every build: a crash costs a recompute, a wrong byte costs more.
inline void check(bool invariant, std::source_location at = std::source_location::current()) {
  if (!invariant) [[unlikely]] {
    (void)std::fprintf(stderr, "ctxmem: broken invariant at %s:%u\n", at.file_name(), at.line());
    std::abort();
  }
}

// For invariants on paths that run for every block. Only builds without NDEBUG test them, which
// includes every build under a sanitizer.
inline void debug_check([[maybe_unused]] bool invariant, [[maybe_unused]] std::source_location at =
                                                             std::source_location::current()) {
#ifndef NDEBUG
  check(invariant, at);
#endif
}

}  // namespace ctxmem
