// What the retention policy tells the eviction orders about a chain.
#pragma once

#include <compare>
#include <cstdint>

namespace ctxmem {

// A slot in the table of chains, under that slot's generation.
using ChainId = uint32_t;
constexpr ChainId kNoChain = 0;
constexpr uint32_t kChainSlots = 1 << 16;
constexpr uint32_t kFirstChainSlot = 1;

constexpr uint32_t slot_of(ChainId chain) { return chain % kChainSlots; }

// Chains of one grade and one age are worth the same.
struct Rank {
  uint32_t grade = 0;
  uint64_t since_ms = 0;
  uint64_t serial = 0;  // orders those of one millisecond
  ChainId chain = kNoChain;

  auto operator<=>(const Rank&) const = default;
};

}  // namespace ctxmem
