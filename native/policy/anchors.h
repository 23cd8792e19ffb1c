#pragma once

#include "base/relaxed.h"
#include "base/stable_array.h"
#include "index/hash_table.h"
#include "types/block.h"

namespace ctxmem {

// The keys by which a chain is recognised, from the deepest: its last key, the one before (the last
// may be a partial block), the middle one, and the one where its next put is expected.
enum class Anchor : uint8_t { kTip, kBeforeTip, kMiddle, kCursor };
constexpr std::array kAnchors{Anchor::kTip, Anchor::kBeforeTip, Anchor::kMiddle, Anchor::kCursor};

// The hashes of each chain's anchors, and the chain that last claimed each hash.
//
// One thread changes it at a time. The const methods may run beside that thread, without a lock,
// and may then overlook an anchor that is being changed.
class Anchors {
 public:
  struct Match {
    uint32_t slot = 0;  // the chain's; 0 if there is no match
    Anchor anchor = Anchor::kTip;
    size_t at = 0;  // among the keys
  };

  explicit Anchors(size_t max_slots);

  uint64_t hash(uint64_t space, const Key& key) const;
  Match match(uint64_t hash) const;
  Match deepest_match(uint64_t space, Keys keys) const;

  uint64_t get(uint32_t slot, Anchor anchor) const {
    return hashes_[slot][static_cast<size_t>(anchor)];
  }
  // A hash of 0 clears the anchor.
  void set(uint32_t slot, Anchor anchor, uint64_t hash);
  void add_slot() { hashes_.append(); }

 private:
  std::optional<Anchor> anchor_in(uint32_t slot, uint64_t hash) const;

  uint64_t seed_;
  HashTable slots_;
  StableArray<std::array<Relaxed<uint64_t>, kAnchors.size()>> hashes_;
};

}  // namespace ctxmem
