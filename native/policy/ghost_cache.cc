#include "policy/ghost_cache.h"

#include <bit>

#include "base/hash.h"

namespace ctxmem {
namespace {

constexpr uint32_t kOutcomeMask = 15;
static_assert(kOutcomeNames.size() <= kOutcomeMask + 1);

}  // namespace

GhostCache::GhostCache(size_t capacity) {
  if (capacity > 0) memory_ = Mapping::prefaulted(round_up(capacity * 4, sizeof(Bucket)));
}

uint64_t GhostCache::stamp_of(std::string_view space) const {
  return fold_multiply(std::hash<std::string_view>{}(space) ^ seed_, kGoldenRatio);
}

GhostCache::Place GhostCache::place_of(uint64_t stamp, const Key& key) const {
  const auto [low, high] = std::bit_cast<std::array<uint64_t, 2>>(key);
  const uint64_t hash = fold_multiply(fold_multiply(low ^ stamp, high ^ seed_), kGoldenRatio);
  const size_t bucket = (hash >> 32) * (memory_.size() / sizeof(Bucket)) >> 32;
  return {reinterpret_cast<Bucket*>(memory_.data()) + bucket,
          static_cast<uint32_t>(hash) & ~kOutcomeMask};
}

void GhostCache::note(uint64_t stamp, const Key& key, LookupOutcome why) {
  if (memory_.size() == 0) return;
  settle();
  latest_ = place_of(stamp, key);
  latest_.slot |= static_cast<uint32_t>(why);
  __builtin_prefetch(latest_.bucket, 1);
}

void GhostCache::settle() {
  const auto [bucket, slot] = std::exchange(latest_, {});
  if (bucket == nullptr) return;
  auto* const replaced = std::find_if(bucket->begin(), bucket->end() - 1, [&](uint32_t other) {
    return (other ^ slot) <= kOutcomeMask;
  });
  std::copy_backward(bucket->begin(), replaced, replaced + 1);
  bucket->front() = slot;
}

LookupOutcome GhostCache::recall(uint64_t stamp, const Key& key) const {
  if (memory_.size() == 0) return LookupOutcome::kNeverStored;
  const Place place = place_of(stamp, key);
  if (latest_.bucket == place.bucket && (latest_.slot ^ place.slot) <= kOutcomeMask) {
    return static_cast<LookupOutcome>(latest_.slot & kOutcomeMask);
  }
  for (const uint32_t slot : *place.bucket) {
    if (slot != 0 && (slot ^ place.slot) <= kOutcomeMask)
      return static_cast<LookupOutcome>(slot & kOutcomeMask);
  }
  return LookupOutcome::kNeverStored;
}

}  // namespace ctxmem
