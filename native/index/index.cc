#include "index/index.h"

#include <algorithm>
#include <cstring>

#include "base/hash.h"

namespace ctxmem {
namespace {

bool has_key(const Entry& entry, SpaceId space, const Key& key) {
  return entry.space == space && std::memcmp(&entry.key, &key, sizeof key) == 0;
}

}  // namespace

Index::Index(size_t max_entries)
    : names(max_entries),
      max_entries_(max_entries),
      seeds_{random_u64(), random_u64(), random_u64()},
      table_(max_entries),
      entries_(max_entries + 1) {
  entries_.append();
}

uint32_t Index::hash(SpaceId space, const Key& key) const {
  const auto halves = std::bit_cast<std::array<uint64_t, 2>>(key);
  const uint64_t mixed = fold_multiply(halves[0] ^ seeds_[0], halves[1] ^ seeds_[1]);
  return static_cast<uint32_t>(fold_multiply(mixed ^ seeds_[2] ^ space, kGoldenRatio));
}

EntryId Index::probe(uint32_t hash, SpaceId space, const Key& key) const {
  return table_.find(hash, [&](EntryId id) { return has_key(entries_[id], space, key); });
}

EntryId Index::find(SpaceId space, const Key& key) const {
  return probe(hash(space, key), space, key);
}

EntryId Index::find(std::string_view space, const Key& key) const {
  const auto known = names.find_space(space);
  return known ? find(*known, key) : kNoEntry;
}

Index::IdGroup Index::find_group(std::optional<SpaceId> space, Keys keys) const {
  IdGroup ids{};
  const size_t count = space ? std::min(kGroup, keys.size()) : 0;
  std::array<uint32_t, kGroup> hashes{};
  for (size_t i = 0; i < count; ++i) {
    hashes[i] = hash(*space, keys[i]);
    table_.prefetch(hashes[i]);
  }
  for (size_t i = 0; i < count; ++i) {
    ids[i] = table_.find(hashes[i], [](EntryId) { return true; });
    __builtin_prefetch(&entries_[ids[i]]);
    __builtin_prefetch(&entries_[ids[i]].cold);
  }
  // The first entry with the key's hash is nearly always the key's.
  for (size_t i = 0; i < count; ++i) {
    if (ids[i] != kNoEntry && !has_key(entries_[ids[i]], *space, keys[i])) {
      ids[i] = probe(hashes[i], *space, keys[i]);
    }
  }
  return ids;
}

EntryId Index::create(const Key& key, LabelId label) {
  check(room() > 0);
  debug_check(find(names.space_of(label), key) == kNoEntry);
  EntryId id = first_unused_;
  if (id != kNoEntry) {
    first_unused_ = entries_[id].parent;
  } else {
    id = end();
    entries_.append();
  }
  Entry& entry = *std::construct_at(&entries_[id]);
  entry.key = key;
  entry.space = names.space_of(label);
  entry.label = label;
  entry.named = true;
  names.share(label);
  link_to_label(id);
  table_.insert(hash(entry.space, key), id);
  ++size_;
  return id;
}

void Index::link_to_label(EntryId id) {
  Entry& entry = entries_[id];
  Names::LabelRecord& list = names.record(entry.label);
  entry.earlier = std::exchange(list.latest, id);
  entry.later = kNoEntry;
  (entry.earlier != kNoEntry ? entries_[entry.earlier].later : list.earliest) = id;
}

void Index::unlink_from_label(EntryId id) {
  const Entry& entry = entries_[id];
  Names::LabelRecord& list = names.record(entry.label);
  (entry.later != kNoEntry ? entries_[entry.later].earlier : list.latest) = entry.earlier;
  (entry.earlier != kNoEntry ? entries_[entry.earlier].later : list.earliest) = entry.later;
}

void Index::relabel(EntryId id, LabelId label) {
  Entry& entry = entries_[id];
  if (entry.label == label) return;
  debug_check(!entry.stored() && names.space_of(label) == entry.space);
  unlink_from_label(id);
  names.share(label);
  names.release(std::exchange(entry.label, label));
  link_to_label(id);
}

EntryId Index::rotate(LabelId label) {
  const EntryId id = names.record(label).earliest;
  if (id == kNoEntry) return kNoEntry;
  unlink_from_label(id);
  link_to_label(id);
  return id;
}

std::vector<EntryId> Index::of_session(TenantId tenant, const std::string& session) const {
  std::vector<EntryId> ids;
  // Blocks without a session have the empty name, but are not a session.
  if (session.empty()) return ids;
  for (auto at = names.first_label(tenant, session);
       at != names.labels().end() && at->first.tenant == tenant &&
       at->first.label.session == session;
       ++at) {
    for (EntryId id = names.record(at->second).earliest; id != kNoEntry; id = entries_[id].later) {
      ids.push_back(id);
    }
  }
  return ids;
}

void Index::unname(EntryId id) {
  Entry& entry = entries_[id];
  if (!entry.named) return;
  entry.named = false;
  table_.erase(hash(entry.space, entry.key), id);
}

void Index::destroy(EntryId id) {
  Entry& entry = entries_[id];
  debug_check(entry.pins.count() == 0 && !entry.ordered() && !entry.has_children());
  unname(id);
  unlink_from_label(id);
  names.release(entry.label);
  entry.space = 0;  // no namespace has this number, so a stale id matches no key
  entry.parent = std::exchange(first_unused_, id);
  --size_;
}

}  // namespace ctxmem
