// Why a lookup found a block, or did not.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

namespace ctxmem {

// The values travel on the wire. Where nodes differ on a block, the lowest holds.
enum class Fate : uint8_t {
  kDram = 0,
  kPeer = 1,
  kFlash = 2,
  kObject = 3,
  kCorrupt = 4,
  kTierDown = 5,
  kExpired = 6,
  kEvicted = 7,
  kPurged = 8,
  kRefused = 9,
  kNodeDown = 10,     // only a client can tell
  kNeverStored = 11,  // or gone for too long to be remembered
};

constexpr std::array kFateNames{"dram",    "peer",      "flash",     "object",
                                "corrupt", "tier_down", "expired",   "evicted",
                                "purged",  "refused",   "node_down", "never_stored"};

constexpr bool is_hit(Fate fate) { return fate <= Fate::kObject; }

inline size_t leading_hits(std::span<const Fate> fates) {
  return std::ranges::find_if_not(fates, is_hit) - fates.begin();
}

// Blocks asked for, by their fate.
struct FateCounts {
  std::array<uint64_t, kFateNames.size()> blocks{};

  uint64_t& operator[](Fate fate) { return blocks[static_cast<size_t>(fate)]; }
  bool operator==(const FateCounts&) const = default;

  void operator+=(const FateCounts& more) {
    for (size_t i = 0; i < blocks.size(); ++i) blocks[i] += more.blocks[i];
  }

  // In a prefix, a block behind a miss is of no use, and shares that miss's cause.
  static FateCounts of(std::span<const Fate> fates, bool prefix) {
    FateCounts counts;
    Fate counted = Fate::kDram;
    for (auto run = fates.begin(); run != fates.end();) {
      const Fate fate = *run;
      const auto end = std::find_if(run, fates.end(), [fate](Fate next) { return next != fate; });
      if (!prefix || is_hit(counted) || !is_hit(fate)) counted = fate;
      counts[counted] += end - run;
      run = end;
    }
    return counts;
  }
};

}  // namespace ctxmem
