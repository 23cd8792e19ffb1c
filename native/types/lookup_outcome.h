// Why a lookup found a block, or did not.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

namespace ctxmem {

// The values travel on the wire. If nodes report different outcomes for a block, the lowest wins.
enum class LookupOutcome : uint8_t {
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
  kNeverStored = 11,  // or gone so long that the node has no record of it
};

constexpr std::array kOutcomeNames{"dram",    "peer",      "flash",     "object",
                                   "corrupt", "tier_down", "expired",   "evicted",
                                   "purged",  "refused",   "node_down", "never_stored"};

constexpr bool is_hit(LookupOutcome outcome) { return outcome <= LookupOutcome::kObject; }

inline size_t leading_hits(std::span<const LookupOutcome> outcomes) {
  return std::ranges::find_if_not(outcomes, is_hit) - outcomes.begin();
}

// Blocks asked for, by their outcome.
struct OutcomeCounts {
  std::array<uint64_t, kOutcomeNames.size()> blocks{};

  uint64_t& operator[](LookupOutcome outcome) { return blocks[static_cast<size_t>(outcome)]; }
  bool operator==(const OutcomeCounts&) const = default;

  void operator+=(const OutcomeCounts& more) {
    for (size_t i = 0; i < blocks.size(); ++i) blocks[i] += more.blocks[i];
  }

  // Counts the outcomes. With `prefix`, a hit that follows a miss is unusable, so it is counted
  // under the cause of that miss.
  static OutcomeCounts of(std::span<const LookupOutcome> outcomes, bool prefix) {
    OutcomeCounts counts;
    LookupOutcome counted = LookupOutcome::kDram;
    for (auto run = outcomes.begin(); run != outcomes.end();) {
      const LookupOutcome outcome = *run;
      const auto end = std::find_if(run, outcomes.end(),
                                    [outcome](LookupOutcome next) { return next != outcome; });
      if (!prefix || is_hit(counted) || !is_hit(outcome)) counted = outcome;
      counts[counted] += end - run;
      run = end;
    }
    return counts;
  }
};

}  // namespace ctxmem
