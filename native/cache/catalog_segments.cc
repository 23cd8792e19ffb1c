// The Catalog's record of cold copies, and of the segments that hold them.
#include "cache/catalog.h"

namespace ctxmem {

void Catalog::set_segment(SegmentId id, uint64_t serial, Tier tier) {
  Segment& segment = segments_[id];
  totals.tiers[static_cast<size_t>(segment.tier)].add(segment.totals, -1);
  totals.tiers[static_cast<size_t>(tier)].add(segment.totals, 1);
  segment.serial = serial;
  segment.tier = tier;
  set_online(id, true);
}

void Catalog::set_online(SegmentId id, bool online) {
  const auto found = segments_.find(id);
  if (found == segments_.end() || found->second.online == online) return;
  found->second.online = online;
  online ? --offline_segments_ : ++offline_segments_;
}

void Catalog::remove_segment(SegmentId id) {
  check(segments_[id].totals.blocks == 0);
  set_online(id, true);
  segments_.erase(id);
}

void Catalog::recount_tier(EntryId id) {
  Entry& entry = index[id];
  charge(id, -1);
  entry.tier_bits = static_cast<uint8_t>(segments_.at(entry.location.segment).tier);
  charge(id, 1);
}

void Catalog::count_location(const Entry& entry, int sign) {
  Segment& segment = segments_.at(entry.location.segment);
  const ColdTotals one{1, entry.size, entry.location.length, cold_overhead_of(entry)};
  segment.totals.add(one, sign);
  totals.tiers[static_cast<size_t>(segment.tier)].add(one, sign);
}

void Catalog::set_location(EntryId id, const Location& location, uint8_t codec) {
  Entry& entry = index[id];
  debug_check(entry.named);
  charge(id, -1);
  entry.cold.member ? count_location(entry, -1) : cold_.touch(id);
  entry.location = location;
  entry.tier_bits = static_cast<uint8_t>(segments_.at(location.segment).tier);
  entry.codec = codec;
  entry.suspect = false;
  entry.used.set(LastUse::kReused, false);
  count_location(entry, 1);
  charge(id, 1);
  update_record(id);
}

void Catalog::clear_location(EntryId id, LookupOutcome why) {
  Entry& entry = index[id];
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
