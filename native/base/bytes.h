#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

namespace ctxmem {

static_assert(std::endian::native == std::endian::little, "formats are copied as they lie");

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

constexpr size_t kKiB = size_t{1} << 10;
constexpr size_t kMiB = size_t{1} << 20;
constexpr size_t kGiB = size_t{1} << 30;

constexpr uint64_t round_down(uint64_t value, uint64_t unit) { return value / unit * unit; }
constexpr uint64_t round_up(uint64_t value, uint64_t unit) {
  return round_down(value + unit - 1, unit);
}

inline uintptr_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }
inline std::byte* pointer_at(uintptr_t address) { return std::bit_cast<std::byte*>(address); }

}  // namespace ctxmem
