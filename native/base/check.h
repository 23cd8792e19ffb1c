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

}  // namespace ctxmem
