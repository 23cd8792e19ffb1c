#pragma once

#include <cstdint>

namespace ctxmem {

constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

inline uint64_t fold_multiply(uint64_t a, uint64_t b) {
  const auto product = static_cast<__uint128_t>(a) * b;
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

}  // namespace ctxmem
