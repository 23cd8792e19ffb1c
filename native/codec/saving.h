#pragma once

#include <cstddef>

namespace ctxmem::codec {

// The most that `size` bytes may be compressed to. A saving under 3% is not worth the decoding.
constexpr size_t worthwhile_size(size_t size) { return size * 97 / 100; }

// Whether shrinks(piece) holds for any of `samples` pieces, which are spread evenly over `pieces`.
bool any_sample_shrinks(size_t pieces, size_t samples, const auto& shrinks) {
  for (size_t sample = 0; sample < samples; ++sample) {
    if (shrinks(pieces * (2 * sample + 1) / (2 * samples))) return true;
  }
  return false;
}

}  // namespace ctxmem::codec
