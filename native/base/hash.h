#pragma once

#include <cstdint>
#include <string_view>

namespace ctxmem {

constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

inline uint64_t fold_multiply(uint64_t a, uint64_t b) {
  const auto product = static_cast<__uint128_t>(a) * b;
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

// It is the same in every process, unless the seed differs.
inline uint64_t hash_text(std::string_view text, uint64_t seed = 0) {
  uint64_t hash = seed;
  for (const char c : text) hash = fold_multiply(hash + static_cast<uint8_t>(c), kGoldenRatio);
  return hash;
}

}  // namespace ctxmem
