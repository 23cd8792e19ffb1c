// The TierPort's mirror of the durable index.
#include <algorithm>
#include <unordered_set>

#include "cache/scoped_pin.h"
#include "store/tier_port.h"

namespace ctxmem {
namespace {

// Work between two chances for requests to take the lock.
constexpr size_t kRowsAtOnce = 1024;
constexpr size_t kZeroedAtOnce = 4 * kMiB;

// Calls visit(first, last) on short runs of rows that share an origin.
template <typename Visit>
void for_each_run(ManifestView manifest, Visit visit) {
  const auto rows = manifest.rows;
  for (size_t first = 0, last = 0; first < rows.size(); first = last) {
    const size_t limit = std::min(rows.size(), first + kRowsAtOnce);
    while (last < limit && rows[last].origin == rows[first].origin) ++last;
    if (rows[first].origin < manifest.origins.size()) visit(first, last);
  }
}

}  // namespace

void TierPort::set_segment(SegmentId segment, uint64_t serial, Tier tier) {
  const Lock lock(store_.mutex_);
  Catalog::Segment& state = catalog_.segments[segment];
  state.serial = serial;
  state.tier = tier;
  state.online = true;
}

void TierPort::set_online(std::span<const SegmentId> segments, bool online) {
  const Lock lock(store_.mutex_);
  for (const SegmentId id : segments) {
    const auto segment = catalog_.segments.find(id);
    if (segment != catalog_.segments.end()) segment->second.online = online;
  }
}

void TierPort::remove_segments(std::span<const SegmentId> segments) {
  const std::unordered_set<SegmentId> going(segments.begin(), segments.end());
  // Reclaim empties a segment by its manifest first, so only a failure costs this scan.
  if (std::ranges::any_of(live_bytes(segments), [](uint64_t bytes) { return bytes > 0; })) {
    store_.scan([&](EntryId id) {
      if (going.contains(catalog_.index[id].location.segment)) {
        catalog_.clear_location(id, LookupOutcome::kCorrupt);
      }
      return true;
    });
  }
  const Lock lock(store_.mutex_);
  for (const SegmentId id : segments) {
    check(catalog_.segments[id].blocks == 0);
    catalog_.segments.erase(id);
  }
}

std::vector<uint64_t> TierPort::live_bytes(std::span<const SegmentId> segments) {
  const Lock lock(store_.mutex_);
  std::vector<uint64_t> bytes;
  for (const SegmentId id : segments) {
    const auto found = catalog_.segments.find(id);
    bytes.push_back(
        found == catalog_.segments.end() ? 0 : found->second.stored_bytes + found->second.overhead);
  }
  return bytes;
}

void TierPort::adopt(SegmentId segment, ManifestView manifest) {
  for_each_run(manifest, [&](size_t first, size_t last) {
    const Origin& origin = manifest.origins[manifest.rows[first].origin];
    const Lock lock(store_.mutex_);
    const TenantId tenant = catalog_.tenants.of_space(origin.space);
    const auto space = catalog_.hold_space(tenant, origin.space);
    const auto label = catalog_.hold_label(tenant, origin.label);
    const uint64_t now = store_.clock_();
    for (const Row& row : manifest.rows.subspan(first, last - first)) {
      const bool expired = origin.label.ttl_ms > 0 && row.used_ms + origin.label.ttl_ms <= now;
      if (!expired && row.size > 0 && Arena::footprint(row.size) <= catalog_.arena.capacity()) {
        adopt_row(segment, row, tenant, space.id(), label.id(), now);
      }
    }
  });
}

void TierPort::adopt_row(SegmentId segment, const Row& row, TenantId tenant, SpaceId space,
                         LabelId label, uint64_t now_ms) {
  const auto pin = [&](const Key& key) {
    return catalog_.pin_or_create(tenant, space, key, label);
  };
  const ScopedPin parent(catalog_, row.has_parent != 0 ? pin(row.parent) : kNoEntry);
  const ScopedPin block(catalog_, pin(row.key));
  Entry& entry = catalog_.index[block.id()];
  // What is in DRAM or on its way there may be another put's bytes, and stays.
  if (block.id() == kNoEntry || entry.resident || entry.pins > 1) return;
  if (entry.cold.member &&
      catalog_.segments.at(entry.location.segment).serial > catalog_.segments.at(segment).serial) {
    return;
  }
  catalog_.clear_location(block.id(), LookupOutcome::kEvicted);
  catalog_.attach(block.id(), parent.id());
  catalog_.index.relabel(block.id(), label);
  entry.size = row.size;
  entry.used_ms = std::min(row.used_ms, now_ms);
  catalog_.set_location(block.id(), {segment, row.offset, row.length}, row.codec);
}

template <typename Visit>
void TierPort::for_each_live(SegmentId segment, ManifestView manifest, Visit visit) {
  for_each_run(manifest, [&](size_t first, size_t last) {
    const Lock lock(store_.mutex_);
    const uint64_t now = store_.clock_();
    const auto space =
        catalog_.index.spaces.find(manifest.origins[manifest.rows[first].origin].space);
    for (size_t i = first; space && i < last; ++i) {
      const Row& row = manifest.rows[i];
      const EntryId id = catalog_.index.find(*space, row.key);
      const Entry& entry = catalog_.index[id];
      if (entry.cold.member && entry.location == Location{segment, row.offset, row.length} &&
          !catalog_.expire_if_due(id, now)) {
        visit(i, id);
      }
    }
  });
}

std::vector<Worth> TierPort::survey(SegmentId segment, ManifestView manifest) {
  std::vector<Worth> worth(manifest.rows.size(), Worth::kDead);
  for_each_live(segment, manifest, [&](size_t i, EntryId id) {
    worth[i] = catalog_.index[id].reused ? Worth::kWanted : Worth::kLive;
    manifest.rows[i].used_ms = catalog_.index[id].used_ms;
  });
  return worth;
}

void TierPort::relocate(SegmentId from, ManifestView manifest, SegmentId to,
                        std::span<const uint32_t> offsets) {
  check(to == 0 || offsets.size() == manifest.rows.size());
  for_each_live(from, manifest, [&](size_t i, EntryId id) {
    if (to == 0) return catalog_.clear_location(id, LookupOutcome::kEvicted);
    catalog_.set_location(id, {to, offsets[i], manifest.rows[i].length}, manifest.rows[i].codec);
  });
}

uint64_t TierPort::trim(uint64_t stored_bytes, uint64_t max_blocks) {
  const Lock lock(store_.mutex_);
  return catalog_.trim(stored_bytes, max_blocks);
}

uint64_t TierPort::purge(const Selector& selector) {
  const std::set<std::string_view> spaces(selector.spaces.begin(), selector.spaces.end());
  uint64_t blocks = 0;
  size_t zeroed = 0;
  store_.scan([&](EntryId id) {
    Entry& entry = catalog_.index[id];
    const Label& label = catalog_.index.labels[entry.label];
    if ((selector.session && label.session != selector.session) ||
        (selector.salt && label.salt != selector.salt) ||
        !spaces.contains(catalog_.index.spaces[entry.space])) {
      return true;
    }
    ++blocks;
    zeroed += entry.resident ? entry.size : 0;
    entry.purged = true;
    catalog_.drop(id, LookupOutcome::kPurged);
    return zeroed < kZeroedAtOnce || std::exchange(zeroed, 0) == 0;
  });
  const Lock lock(store_.mutex_);
  store_.dirty_.remove_dropped();
  store_.session_pins_.remove_dropped();
  store_.changed_.notify_all();
  return blocks;
}

std::vector<TierPort::Sighting> TierPort::locate(Keys keys) {
  std::vector<Sighting> sightings;
  for (const std::string& space : spaces()) {
    const Lock lock(store_.mutex_);
    const uint64_t now = store_.clock_();
    const std::vector<EntryId> ids = store_.find_all(space, keys);
    for (size_t i = 0; i < ids.size(); ++i) {
      const Entry& entry = catalog_.index[ids[i]];
      if (!entry.stored() || catalog_.expire_if_due(ids[i], now)) continue;
      sightings.push_back(
          {i, {space, catalog_.index.labels[entry.label]}, entry.resident, entry.location.segment});
    }
  }
  return sightings;
}

std::vector<std::string> TierPort::spaces() {
  const Lock lock(store_.mutex_);
  std::vector<std::string> spaces;
  for (const auto& known : catalog_.index.spaces.all()) spaces.push_back(known.first);
  return spaces;
}

Store::Counters TierPort::counters() {
  const Lock lock(store_.mutex_);
  std::array<Catalog::Segment, kTiers> sums{};
  for (const auto& [id, segment] : catalog_.segments) {
    Catalog::Segment& sum = sums[static_cast<size_t>(segment.tier)];
    sum.blocks += segment.blocks;
    sum.bytes += segment.bytes;
    sum.stored_bytes += segment.stored_bytes;
  }
  return {
      {"flash_blocks", sums[0].blocks},
      {"flash_bytes", sums[0].bytes},
      {"flash_stored_bytes", sums[0].stored_bytes},
      {"object_blocks", sums[1].blocks},
      {"object_bytes", sums[1].bytes},
      {"object_stored_bytes", sums[1].stored_bytes},
      {"peer_blocks", sums[2].blocks},
      {"peer_bytes", sums[2].bytes},
      {"dirty_bytes", store_.dirty_.bytes()},
      {"loading_bytes", store_.faults_.bytes()},
      {"prefetch_queued_blocks", store_.faults_.queued_prefetches()},
      {"prefetched_blocks_total", store_.faults_.prefetched()},
      {"prefetch_used_blocks_total", catalog_.totals().prefetches_used},
      {"prefetch_wasted_blocks_total", catalog_.totals().prefetches_wasted},
      {"unwritten_blocks_total", store_.dirty_.losses()},
      {"cold_evicted_blocks_total", catalog_.totals().trimmed},
  };
}

}  // namespace ctxmem
