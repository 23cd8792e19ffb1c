#include "policy/anchors.h"

#include <algorithm>

#include "base/hash.h"
#include "base/system.h"

namespace ctxmem {

Anchors::Anchors(size_t max_slots)
    : seed_(random_u64()), slots_(max_slots * kAnchors.size()), hashes_(max_slots) {}

uint64_t Anchors::hash(uint64_t space, const Key& key) const {
  const auto halves = std::bit_cast<std::array<uint64_t, 2>>(key);
  return fold_multiply(fold_multiply(halves[0] ^ seed_, halves[1] ^ ~seed_) ^ space, kGoldenRatio);
}

std::optional<Anchor> Anchors::anchor_in(uint32_t slot, uint64_t hash) const {
  for (const Anchor anchor : kAnchors) {
    if (get(slot, anchor) == hash) return anchor;
  }
  return std::nullopt;
}

Anchors::Match Anchors::match(uint64_t hash) const {
  std::optional<Anchor> anchor;
  const uint32_t slot = slots_.find(static_cast<uint32_t>(hash), [&](uint32_t candidate) {
    anchor = anchor_in(candidate, hash);
    return anchor.has_value();
  });
  return {slot, anchor.value_or(Anchor::kTip)};
}

Anchors::Match Anchors::deepest_match(uint64_t space, Keys keys) const {
  constexpr size_t kAhead = 8;
  for (size_t at = keys.size(); at-- > 0;) {
    if (at >= kAhead) slots_.prefetch(static_cast<uint32_t>(hash(space, keys[at - kAhead])));
    const Match found = match(hash(space, keys[at]));
    if (found.slot != 0) return {found.slot, found.anchor, at};
  }
  return {};
}

void Anchors::set(uint32_t slot, Anchor anchor, uint64_t hash) {
  const uint64_t old = get(slot, anchor);
  const bool claimed_old = old != 0 && match(old).slot == slot;
  const uint32_t claimant = hash != 0 ? match(hash).slot : slot;
  hashes_[slot][static_cast<size_t>(anchor)].update(hash);
  if (claimed_old && !anchor_in(slot, old)) slots_.erase(static_cast<uint32_t>(old), slot);
  if (claimant == slot) return;
  if (claimant != 0) slots_.erase(static_cast<uint32_t>(hash), claimant);
  slots_.insert(static_cast<uint32_t>(hash), slot);
}

}  // namespace ctxmem
