// The TierPort's view of the segment table.
#include <algorithm>
#include <unordered_set>

#include "store/tier_port.h"

namespace ctxmem {

void TierPort::add_segment(SegmentId segment, uint64_t serial, Tier tier) {
  const WriteLock lock(core_.lock);
  catalog_.segments.set(segment, serial, tier);
}

void TierPort::set_online(std::span<const SegmentId> segments, bool online) {
  WriteLock lock(core_.lock);
  for (const SegmentId id : segments) {
    catalog_.segments.set_online(id, online);
    lock.step();
  }
}

void TierPort::remove_segments(std::span<const SegmentId> segments) {
  const std::unordered_set<SegmentId> going(segments.begin(), segments.end());
  // Reclaim empties a segment by its manifest first, so only a failure costs this scan.
  if (std::ranges::any_of(live_bytes(segments), [](uint64_t bytes) { return bytes > 0; })) {
    core_.change_where(
        1, UINT32_MAX,
        [&](const Entry& entry)
            READS_INDEX { return going.contains(catalog_.index.segment_of(entry)); },
        [&](EntryId id) WRITES_INDEX { catalog_.clear_location(id, LookupOutcome::kCorrupt); });
  }
  WriteLock lock(core_.lock);
  for (const SegmentId id : segments) {
    catalog_.segments.remove(id);
    lock.step();
  }
}

void TierPort::seal_segment(SegmentId segment, const SegmentTable::Sealed& sealed) {
  const WriteLock lock(core_.lock);
  catalog_.segments.seal(segment, sealed);
}

std::vector<uint64_t> TierPort::live_bytes(std::span<const SegmentId> segments) {
  std::vector<uint64_t> bytes;
  ReadLock lock(core_.lock);
  for (const SegmentId id : segments) {
    const auto live =
        catalog_.segments.contains(id) ? catalog_.segments.at(id).totals : ColdTotals{};
    bytes.push_back(live.stored_bytes + live.overhead);
    lock.yield();
  }
  return bytes;
}

std::pair<uint64_t, uint64_t> TierPort::evicted_and_stored() {
  const PolicyLock lock(core_.lock);
  std::pair<uint64_t, uint64_t> totals;
  for (const auto& [name, id] : catalog_.tenants.all()) {
    Traffic& traffic = catalog_.tenants[id].traffic;
    totals.first += traffic.lookups[LookupOutcome::kEvicted];
    totals.second += traffic.stored;
  }
  return totals;
}

TierPort::VolumeSurvey TierPort::survey_volume(VolumeId volume, size_t count) {
  const ReadLock lock(core_.lock);
  const SegmentTable& table = catalog_.segments;
  return {table.usage(volume), table.emptiest(volume, count), table.oldest(volume, count)};
}

}  // namespace ctxmem
