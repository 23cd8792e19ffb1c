// The Catalog's record of cold copies.
#include "cache/catalog.h"

namespace ctxmem {

void Catalog::recount_tier(EntryId id) {
  ColdCopy copy = index.cold_copy(index[id]);
  const Tier tier = segments.at(copy.location.segment).tier;
  if (std::exchange(copy.tier, tier) == tier) return;
  charge(id, -1);
  index.clear_cold_copy(id);
  index.set_cold_copy(id, copy);
  charge(id, 1);
  index.compact_if_idle(id);
}

void Catalog::count_location(const Entry& entry, int sign) {
  const Location location = index.cold_copy(entry).location;
  const ColdTotals one{1, index.size_of(entry), location.length, cold_overhead_of(entry)};
  segments.count(location.segment, one, sign);
}

EntryId Catalog::add_cold(const Names::Hold& names, const Key& key, EntryId parent, uint32_t size,
                          uint64_t used_ms, const ColdCopy& copy) {
  const EntryId id = index.create(key, names.label());
  ++account(id).entries;
  index.set_parent(id, parent);
  index.set_size(id, size);
  index.set_cold_copy(id, copy);
  index.compact_if_idle(id);
  index[id].used.set_ms(used_ms);
  cold_.insert(id);
  count_location(index[id], 1);
  charge(id, 1);
  return id;
}

void Catalog::set_location(EntryId id, const Location& location, uint8_t codec) {
  Entry& entry = index[id];
  debug_check(entry.named());
  const Tier tier = segments.at(location.segment).tier;
  const bool moves = entry.has_location();
  const bool recounted = !moves || index.tier_of(entry) != tier;
  if (recounted) charge(id, -1);
  if (moves) {
    count_location(entry, -1);
    index.clear_cold_copy(id);
  }
  index.set_cold_copy(id, {location, codec, tier});
  if (!moves) cold_.insert(id);
  entry.set_suspect(false);
  entry.used.set(LastUse::kReused, false);
  count_location(entry, 1);
  if (recounted) charge(id, 1);
  update_record(id);
  index.compact_if_idle(id);
}

void Catalog::clear_location(EntryId id, LookupOutcome why) {
  Entry& entry = index[id];
  EntryDetails& details = index.expand(id);
  details.expects_row = false;
  if (!entry.has_location()) return;
  if (!entry.resident()) remember_ghost(id, why);
  count_location(entry, -1);
  // Otherwise a put could find it absent while a tier is still filling it.
  if (details.loading) unname(id);
  // A session's pin is charged by size, which a new put of this key could change.
  if (details.held && !entry.resident()) {
    unname(id);
    ++totals.held_drops;
  }
  charge(id, -1);
  cold_.erase(id);
  index.clear_cold_copy(id);
  charge(id, 1);
  update_record(id);
  detach_if_unordered(id);
}

}  // namespace ctxmem
