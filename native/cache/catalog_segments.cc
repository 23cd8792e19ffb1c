// The Catalog's record of cold copies.
#include "cache/catalog.h"

namespace ctxmem {

void Catalog::recount_tier(EntryId id) {
  Entry& entry = index[id];
  charge(id, -1);
  entry.tier_bits = static_cast<uint8_t>(segments.at(entry.location.segment).tier);
  charge(id, 1);
}

void Catalog::count_location(const Entry& entry, int sign) {
  const ColdTotals one{1, entry.size, entry.location.length, cold_overhead_of(entry)};
  segments.count(entry.location.segment, one, sign);
}

void Catalog::set_location(EntryId id, const Location& location, uint8_t codec) {
  Entry& entry = index[id];
  debug_check(entry.named);
  charge(id, -1);
  entry.cold.member ? count_location(entry, -1) : cold_.touch(id);
  entry.location = location;
  entry.tier_bits = static_cast<uint8_t>(segments.at(location.segment).tier);
  entry.codec = codec;
  entry.suspect = false;
  entry.used.set(LastUse::kReused, false);
  count_location(entry, 1);
  charge(id, 1);
  update_record(id);
}

void Catalog::clear_location(EntryId id, LookupOutcome why) {
  Entry& entry = index[id];
  entry.expects_row = false;
  if (!entry.cold.member) return;
  if (!entry.resident) remember_ghost(id, why);
  count_location(entry, -1);
  entry.location = {};
  // Otherwise a put could find it absent while a tier is still filling it.
  if (entry.loading) unname(id);
  // A session's pin is charged by size, which a new put of this key could change.
  if (entry.held && !entry.resident) {
    unname(id);
    ++totals.held_drops;
  }
  charge(id, -1);
  cold_.erase(id);
  charge(id, 1);
  update_record(id);
  detach_if_unordered(id);
}

}  // namespace ctxmem
