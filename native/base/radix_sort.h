#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <vector>

namespace ctxmem {

// Sorts stably by key_of(item), a uint64_t. For millions of small items it is several times as
// fast as std::sort, since it makes one pass for every 11 bits in which the keys differ.
template <typename T, typename KeyOf>
void radix_sort(std::vector<T>& items, KeyOf key_of) {
  constexpr int kDigitBits = 11;
  constexpr uint64_t kDigitMask = (1 << kDigitBits) - 1;
  uint64_t differing = 0;
  for (const T& item : items) differing |= key_of(item) ^ key_of(items.front());
  std::vector<T> sorted(items.size());
  while (differing != 0) {
    const int shift = __builtin_ctzll(differing);
    differing &= ~(kDigitMask << shift);
    std::array<size_t, kDigitMask + 1> next{};
    for (const T& item : items) ++next[key_of(item) >> shift & kDigitMask];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), size_t{0});
    for (const T& item : items) sorted[next[key_of(item) >> shift & kDigitMask]++] = item;
    items.swap(sorted);
  }
}

}  // namespace ctxmem
