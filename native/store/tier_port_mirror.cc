// The TierPort's mirror of the durable index.
#include <algorithm>

#include "store/tier_port.h"

namespace ctxmem {

void TierPort::adopt(SegmentId segment, ManifestView manifest) {
  WriteLock lock(core_.lock);
  const uint64_t now = core_.clock();
  for (auto run = manifest.rows.begin(); run != manifest.rows.end();) {
    const uint32_t origin = run->origin;
    const auto end = std::find_if(run, manifest.rows.end(),
                                  [&](const Row& row) { return row.origin != origin; });
    const std::span<const Row> rows(std::exchange(run, end), end);
    if (origin >= manifest.origins.size()) continue;
    const auto& [space, label] = manifest.origins[origin];
    const Names::Hold names = catalog_.hold_names(catalog_.tenants.of_space(space), space, label);
    for (const Row& row : rows) {
      const bool expired = label.ttl_ms > 0 && row.used_ms + label.ttl_ms <= now;
      if (!expired && row.size > 0 && Arena::footprint(row.size) <= catalog_.arena.capacity()) {
        adopt_row(segment, row, names, now);
      }
      lock.step();
    }
  }
}

void TierPort::adopt_row(SegmentId segment, const Row& row, const Names::Hold& names,
                         uint64_t now_ms) {
  const ScopedPin parent(
      catalog_, row.has_parent != 0 ? catalog_.pin_or_create(names, row.parent) : kNoEntry);
  const ScopedPin block(catalog_, catalog_.pin_or_create(names, row.key));
  Entry& entry = catalog_.index[block.id()];
  if (block.id() == kNoEntry) return;
  const auto& segments = catalog_.segments;
  if (entry.cold.member &&
      segments.at(entry.location.segment).serial > segments.at(segment).serial) {
    return;
  }
  if (entry.expects_row && entry.size == row.size && entry.label == names.label()) {
    return catalog_.set_location(block.id(), {segment, row.offset, row.length}, row.codec);
  }
  // Anything else that is in DRAM or on its way there may be another put's bytes, and stays.
  if (entry.resident || (entry.ordered() && entry.pins.count() > 1)) return;
  catalog_.clear_location(block.id(), LookupOutcome::kEvicted);
  catalog_.attach(block.id(), parent.id());
  catalog_.index.relabel(block.id(), names.label());
  entry.size = row.size;
  entry.used.set_ms(std::min(row.used_ms, now_ms));
  catalog_.set_location(block.id(), {segment, row.offset, row.length}, row.codec);
}

template <typename Visit>
void TierPort::for_each_live(SegmentId segment, ManifestView manifest, Visit visit) {
  WriteLock lock(core_.lock);
  const uint64_t now = core_.clock();
  for (size_t i = 0; i < manifest.rows.size(); ++i) {
    lock.step();
    const Row& row = manifest.rows[i];
    if (row.origin >= manifest.origins.size()) continue;
    const EntryId id = catalog_.index.find(manifest.origins[row.origin].space, row.key);
    const Entry& entry = catalog_.index[id];
    if (entry.cold.member && entry.location == Location{segment, row.offset, row.length} &&
        !catalog_.expire_if_due(id, now)) {
      visit(i, id);
    }
  }
}

void TierPort::move_segment(SegmentId segment, Tier tier, ManifestView manifest) {
  {
    const WriteLock lock(core_.lock);
    catalog_.segments.set(segment, catalog_.segments.at(segment).serial, tier);
  }
  for_each_live(segment, manifest,
                [&](size_t, EntryId id) WRITES_INDEX { catalog_.recount_tier(id); });
}

std::vector<Worth> TierPort::survey(SegmentId segment, ManifestView manifest) {
  std::vector<Worth> worth(manifest.rows.size(), Worth::kDead);
  for_each_live(segment, manifest, [&](size_t i, EntryId id) READS_INDEX {
    const LastUse& used = catalog_.index[id].used;
    worth[i] = used.has(LastUse::kReused) ? Worth::kWanted : Worth::kLive;
    manifest.rows[i].used_ms = used.ms();
  });
  return worth;
}

void TierPort::relocate(SegmentId from, ManifestView manifest, SegmentId to,
                        std::span<const uint32_t> offsets) {
  check(to == 0 || offsets.size() == manifest.rows.size());
  for_each_live(from, manifest, [&](size_t i, EntryId id) WRITES_INDEX {
    if (to == 0) return catalog_.clear_location(id, LookupOutcome::kEvicted);
    catalog_.set_location(id, {to, offsets[i], manifest.rows[i].length}, manifest.rows[i].codec);
  });
}

uint64_t TierPort::trim(uint64_t stored_bytes, uint64_t max_blocks) {
  catalog_.chains.learn_if_due(core_.lock);
  WriteLock lock(core_.lock);
  uint64_t blocks = 0;
  for (uint64_t freed = 0; freed < stored_bytes && blocks < max_blocks; ++blocks) {
    uint64_t one = catalog_.trim_one();
    for (; one == 0 && catalog_.was_interrupted(); one = catalog_.trim_one()) lock.yield();
    if (one == 0) break;
    freed += one;
    lock.step();
  }
  return blocks;
}

std::vector<TierPort::KeyLocation> TierPort::locate(Keys keys) {
  std::vector<KeyLocation> locations;
  const uint64_t now = core_.clock();
  for (const auto& [space, totals] : spaces()) {
    ReadLock lock(core_.lock);
    const Index& index = catalog_.index;
    for (size_t i = 0; i < keys.size(); ++i) {
      lock.yield();
      const Entry& entry = index[index.find(space, keys[i])];
      if (!entry.stored() || catalog_.has_expired(entry, now)) continue;
      locations.push_back(
          {i, {space, index.label_of(entry)}, entry.resident, entry.location.segment});
    }
  }
  return locations;
}

std::map<std::string, BlockTotals> TierPort::spaces() {
  std::map<std::string, BlockTotals> all;
  ReadLock lock(core_.lock);
  const Names& names = catalog_.index.names;
  for (auto at = names.spaces().begin(); at != names.spaces().end();) {
    const auto copied = all.emplace_hint(all.end(), at->first, names.space(at->second).totals);
    lock.yield();
    at = names.spaces().upper_bound(copied->first);
  }
  return all;
}

std::map<std::string, uint64_t> TierPort::counters() {
  const PolicyLock lock(core_.lock);
  const Catalog::Totals& totals = catalog_.totals;
  const auto& [flash, object, peer] = catalog_.segments.by_tier();
  return {
      {"flash_blocks", flash.blocks},
      {"flash_bytes", flash.bytes},
      {"flash_stored_bytes", flash.stored_bytes},
      {"object_blocks", object.blocks},
      {"object_bytes", object.bytes},
      {"object_stored_bytes", object.stored_bytes},
      {"peer_blocks", peer.blocks},
      {"peer_bytes", peer.bytes},
      {"dirty_bytes", core_.dirty.bytes()},
      {"loading_bytes", core_.faults.bytes()},
      {"prefetch_queued_blocks", core_.faults.queued_prefetches()},
      {"prefetched_blocks_total", core_.faults.prefetched()},
      {"prefetch_used_blocks_total", totals.prefetches_used},
      {"prefetch_wasted_blocks_total", totals.prefetches_wasted},
      {"unwritten_blocks_total", core_.dirty.losses()},
      {"cold_evicted_blocks_total", totals.trimmed},
  };
}

}  // namespace ctxmem
