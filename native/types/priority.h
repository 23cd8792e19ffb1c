// What the retention policy tells the eviction orders about a chain.
#pragma once

#include <compare>
#include <cstdint>

namespace ctxmem {

// The low bits are a slot in the table of chains, and the high bits are that slot's generation.
using ChainId = uint32_t;
constexpr ChainId kNoChain = 0;
constexpr uint32_t kChainSlots = 1 << 24;
constexpr uint32_t kFirstChainSlot = 1;

constexpr uint32_t slot_of(ChainId chain) { return chain % kChainSlots; }

// A chain's place in the eviction order. Chains of equal grade and age have equal value.
struct Priority {
  uint32_t grade = 0;
  uint64_t since_ms = 0;
  uint64_t serial = 0;  // breaks ties within a millisecond
  ChainId chain = kNoChain;

  auto operator<=>(const Priority&) const = default;
};

}  // namespace ctxmem
