// The Index's entries: finding, making and ending them, and their details.
#include "index/index.h"

#include <algorithm>

#include "base/hash.h"

namespace ctxmem {

Index::Index(size_t max_entries)
    : names(std::min(max_entries, Names::kMostEntries)),
      max_entries_(std::min(max_entries, Names::kMostEntries)),
      seeds_{random_u64(), random_u64(), random_u64()},
      table_(max_entries_,
             [this](auto ids, auto hashes) NO_THREAD_SAFETY_ANALYSIS { rehash(ids, hashes); }),
      entries_(max_entries_ + 1),
      details_(max_entries_),
      runs_(max_entries_) {
  entries_.append();
}

uint64_t Index::hash(SpaceId space, const Key& key) const {
  const auto halves = std::bit_cast<std::array<uint64_t, 2>>(key);
  const uint64_t mixed = fold_multiply(halves[0] ^ seeds_[0], halves[1] ^ seeds_[1]);
  return fold_multiply(mixed ^ seeds_[2] ^ space, kGoldenRatio);
}

// The entries lie all over memory, so each step from one to its namespace is asked for early.
void Index::rehash(std::span<const EntryId> ids, std::span<uint64_t> hashes) const {
  constexpr size_t kAhead = 16;
  const auto entry_at = [&](size_t i) -> const Entry& {
    return entries_[ids[std::min(i, ids.size() - 1)]];
  };
  for (size_t i = 0; i < ids.size(); ++i) {
    const Entry& last = entry_at(i + 3 * kAhead);
    __builtin_prefetch(&last.key);
    __builtin_prefetch(reinterpret_cast<const std::byte*>(&last + 1) - 1);
    __builtin_prefetch(&run_of(entry_at(i + 2 * kAhead)));
    __builtin_prefetch(&label_record(entry_at(i + kAhead)));
    hashes[i] = hash(space_id(entry_at(i)), entry_at(i).key);
  }
}

EntryId Index::probe(uint64_t hash, SpaceId space, const Key& key) const {
  return table_.find(hash,
                     [&](EntryId id) READS_INDEX { return has_key(entries_[id], space, key); });
}

EntryId Index::find(SpaceId space, const Key& key) const {
  return probe(hash(space, key), space, key);
}

EntryId Index::find(std::string_view space, const Key& key) const {
  const auto known = names.find_space(space);
  return known ? find(*known, key) : kNoEntry;
}

Index::IdGroup Index::find_group(std::optional<SpaceId> space, Keys keys, bool with_details) const {
  IdGroup ids{};
  const size_t count = space ? std::min(kGroup, keys.size()) : 0;
  // Clearing these two would show in a lookup's time.
  std::array<uint64_t, kGroup> hashes;                    // NOLINT(*-member-init)
  std::array<const EntryTable::Bucket*, kGroup> buckets;  // NOLINT(*-member-init)
  for (size_t i = 0; i < count; ++i) {
    hashes[i] = hash(*space, keys[i]);
    buckets[i] = table_.prefetch(hashes[i]);
  }
  std::array<const Entry*, kGroup> entries;  // NOLINT(*-member-init)
  for (size_t i = 0; i < count; ++i) {
    ids[i] = table_.first_match(buckets[i], hashes[i]);
    entries[i] = &entries_[ids[i]];
    __builtin_prefetch(entries[i]);
    __builtin_prefetch(reinterpret_cast<const std::byte*>(entries[i] + 1) - 1);
  }
  // The first entry with the key's tag is nearly always the key's. Neighbours mostly have the same
  // label or run, whose namespace is then looked up only once.
  uint32_t owner_in_space = UINT32_MAX;
  for (size_t i = 0; i < count; ++i) {
    if (ids[i] == kNoEntry) continue;
    const Entry& entry = *entries[i];
    const uint32_t owner = entry.owner_ | (entry.state() & Entry::kLocated);
    if (std::memcmp(&entry.key, &keys[i], sizeof(Key)) == 0 &&
        (owner == owner_in_space || space_id(entry) == *space)) [[likely]] {
      owner_in_space = owner;
      if (with_details) __builtin_prefetch(&details(entry).pins, 1);
    } else {
      ids[i] = probe(hashes[i], *space, keys[i]);
    }
  }
  return ids;
}

void Index::add_details(Entry& entry) {
  const uint32_t id = details_.add();
  EntryDetails& added = details_[id];
  added.place = std::exchange(entry.word_, entry.state() | id);
  added.children[static_cast<size_t>(Order::kCold)] = entry.cold_children_;
  entry.compact_ = false;
}

void Index::compact_if_idle(EntryId id) {
  Entry& entry = entries_[id];
  if (entry.compact_ || !entry.has_location() || !entry.named() || entry.resident()) return;
  const EntryDetails& own = details(entry);
  const uint32_t cold_children = children(entry, Order::kCold);
  if (own.in_dram_order || own.pins.count() > 0 || children(entry, Order::kDram) > 0 ||
      cold_children > Entry::kMostColdChildren) {
    return;
  }
  entry.cold_children_ = cold_children;
  details_.remove(std::exchange(entry.word_, own.place) & kIdMask);
  entry.compact_ = true;
}

void Index::count_child(EntryId parent, Order order, int sign) {
  Entry& entry = entries_[parent];
  const uint32_t count = children(entry, order) + sign;
  if (entry.compact_ && order == Order::kCold && count <= Entry::kMostColdChildren) {
    entry.cold_children_ = count;
    return;
  }
  expand(parent).children[static_cast<size_t>(order)] = count;
  if (sign < 0) compact_if_idle(parent);
}

EntryId Index::create(const Key& key, LabelId label) {
  check(room() > 0);
  debug_check(find(names.space_of(label), key) == kNoEntry);
  EntryId id = first_unused_;
  if (id != kNoEntry) {
    first_unused_ = entries_[id].previous_;
  } else {
    id = end();
    entries_.append();
  }
  Entry& entry = *std::construct_at(&entries_[id]);
  entry.key = key;
  entry.owner_ = label;
  entry.word_ = Entry::kNamed | details_.add();
  names.share(label);
  link_after(label, names.record(label).latest, id);
  table_.insert(hash(names.space_of(label), key), id);
  ++size_;
  return id;
}

void Index::set_resident(EntryId id, bool resident) {
  expand(id);
  uint32_t& word = entries_[id].word_;
  word = resident ? word | Entry::kResident : word & ~Entry::kResident;
}

void Index::relabel(EntryId id, LabelId label) {
  Entry& entry = entries_[id];
  debug_check(!entry.stored() && !entry.has_location() && names.space_of(label) == space_id(entry));
  const LabelId old = entry.owner_;
  if (old == label) return;
  unlink(old, id);
  names.share(label);
  names.release(old);
  entry.owner_ = label;
  link_after(label, names.record(label).latest, id);
}

void Index::set_parent(EntryId id, EntryId parent) {
  debug_check(!entries_[id].has_location());
  entries_[id].previous_ = parent;
}

void Index::set_size(EntryId id, uint32_t size) {
  debug_check(!entries_[id].has_location());
  expand(id).size = size;
}

void Index::unname(EntryId id) {
  Entry& entry = entries_[id];
  if (!entry.named()) return;
  expand(id);
  entry.word_ &= ~Entry::kNamed;
  table_.erase(hash(space_id(entry), entry.key), id);
}

void Index::destroy(EntryId id) {
  Entry& entry = entries_[id];
  debug_check(details(entry).pins.count() == 0 && !is_ordered(entry) && !has_children(entry));
  unname(id);
  unlink(entry.owner_, id);
  names.release(entry.owner_);
  details_.remove(std::exchange(entry.word_, 0) & kIdMask);
  entry.owner_ = 0;  // This label is in no namespace, so a stale id matches no key.
  entry.previous_ = std::exchange(first_unused_, id);
  --size_;
}

}  // namespace ctxmem
