#include "index/index.h"

#include <algorithm>
#include <cstring>

#include "base/hash.h"

namespace ctxmem {

Index::Index(size_t max_entries)
    : max_entries_(max_entries), seeds_{random_u64(), random_u64(), random_u64()}, slots_(1024) {
  chunks_.push_back(std::make_unique<Entry[]>(std::min(kChunk - 1, max_entries) + 1));
}

uint32_t Index::hash(SpaceId space, const Key& key) const {
  const auto halves = std::bit_cast<std::array<uint64_t, 2>>(key);
  const uint64_t mixed = fold_multiply(halves[0] ^ seeds_[0], halves[1] ^ seeds_[1]);
  return static_cast<uint32_t>(fold_multiply(mixed ^ seeds_[2] ^ space, kGoldenRatio));
}

EntryId Index::probe(uint32_t hash, SpaceId space, const Key& key) const {
  for (size_t at = home(hash); slots_[at].id != kNoEntry; at = after(at)) {
    if (slots_[at].hash != hash) continue;
    const Entry& entry = (*this)[slots_[at].id];
    if (entry.space == space && std::memcmp(&entry.key, &key, sizeof key) == 0) {
      return slots_[at].id;
    }
  }
  return kNoEntry;
}

EntryId Index::find(SpaceId space, const Key& key) const {
  return probe(hash(space, key), space, key);
}

void Index::find_all(SpaceId space, Keys keys, EntryId* out) const {
  constexpr size_t kGroup = 32;
  std::array<uint32_t, kGroup> hashes{};
  for (size_t first = 0; first < keys.size(); first += kGroup) {
    const size_t count = std::min(kGroup, keys.size() - first);
    for (size_t i = 0; i < count; ++i) {
      hashes[i] = hash(space, keys[first + i]);
      __builtin_prefetch(&slots_[home(hashes[i])]);
    }
    for (size_t i = 0; i < count; ++i) __builtin_prefetch(&(*this)[slots_[home(hashes[i])].id]);
    for (size_t i = 0; i < count; ++i) out[first + i] = probe(hashes[i], space, keys[first + i]);
  }
}

void Index::place(Slot slot) {
  size_t at = home(slot.hash);
  while (slots_[at].id != kNoEntry) at = after(at);
  slots_[at] = slot;
}

EntryId Index::create(SpaceId space, const Key& key, LabelId label) {
  check(room() > 0);
  if (4 * (size_ + 1) > 3 * slots_.size()) {
    for (const Slot slot : std::exchange(slots_, std::vector<Slot>(2 * slots_.size()))) {
      if (slot.id != kNoEntry) place(slot);
    }
  }
  EntryId id = first_unused_;
  if (id != kNoEntry) {
    first_unused_ = (*this)[id].parent;
  } else {
    if (end_ / kChunk == chunks_.size()) chunks_.push_back(std::make_unique<Entry[]>(kChunk));
    id = end_++;
  }
  Entry& entry = (*this)[id] = Entry{};
  entry.key = key;
  entry.space = spaces.share(space);
  join_label(id, label);
  entry.named = true;
  place({hash(space, key), id});
  ++size_;
  return id;
}

void Index::join_label(EntryId id, LabelId label) {
  Entry& entry = (*this)[id];
  entry.label = labels.share(label);
  if (labels[label].session.empty()) return;
  if (label >= latest_by_label_.size()) latest_by_label_.resize(label + 1);
  entry.earlier = std::exchange(latest_by_label_[label], id);
  entry.later = kNoEntry;
  if (entry.earlier != kNoEntry) (*this)[entry.earlier].later = id;
}

void Index::leave_label(EntryId id) {
  const Entry& entry = (*this)[id];
  if (!labels[entry.label].session.empty()) {
    (entry.later != kNoEntry ? (*this)[entry.later].earlier : latest_by_label_[entry.label]) =
        entry.earlier;
    if (entry.earlier != kNoEntry) (*this)[entry.earlier].later = entry.later;
  }
  labels.release(entry.label);
}

void Index::relabel(EntryId id, LabelId label) {
  if ((*this)[id].label == label) return;
  leave_label(id);
  join_label(id, label);
}

std::vector<EntryId> Index::of_session(TenantId tenant, const std::string& session) const {
  std::vector<EntryId> ids;
  for (auto at = labels.all().lower_bound(TenantLabel{{session, "", 0}, tenant});
       at != labels.all().end() && at->first.tenant == tenant && at->first.session == session;
       ++at) {
    if (at->second >= latest_by_label_.size()) continue;
    for (EntryId id = latest_by_label_[at->second]; id != kNoEntry; id = (*this)[id].earlier) {
      ids.push_back(id);
    }
  }
  std::ranges::reverse(ids);
  return ids;
}

void Index::unname(EntryId id) {
  Entry& entry = (*this)[id];
  if (!entry.named) return;
  entry.named = false;
  size_t hole = home(hash(entry.space, entry.key));
  while (slots_[hole].id != id) hole = after(hole);
  // Later slots move back over the hole, unless that would put them before their home.
  const size_t mask = slots_.size() - 1;
  for (size_t at = after(hole); slots_[at].id != kNoEntry; at = after(at)) {
    if (((at - home(slots_[at].hash)) & mask) >= ((at - hole) & mask)) {
      slots_[hole] = slots_[at];
      hole = at;
    }
  }
  slots_[hole] = {};
}

void Index::destroy(EntryId id) {
  unname(id);
  Entry& entry = (*this)[id];
  spaces.release(entry.space);
  leave_label(id);
  entry.parent = std::exchange(first_unused_, id);
  --size_;
}

}  // namespace ctxmem
