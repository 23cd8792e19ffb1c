// The TierPort's mirror of the durable index.
#include <algorithm>

#include "store/tier_port.h"

namespace ctxmem {
namespace {

// The leading rows that have the first one's origin, and at most `most` of them.
std::span<Row> same_origin(std::span<Row> rows, size_t most = SIZE_MAX) {
  rows = rows.first(std::min(rows.size(), most));
  return {rows.begin(),
          std::ranges::find_if(rows, [&](const Row& row) { return row.origin != rows[0].origin; })};
}

}  // namespace

void TierPort::adopt(SegmentId segment, ManifestView manifest) {
  WriteLock lock(core_.lock);
  for (std::span<Row> rest = manifest.rows; !rest.empty();) {
    const std::span<const Row> rows = same_origin(rest);
    rest = rest.subspan(rows.size());
    if (rows[0].origin >= manifest.origins.size()) continue;
    adopt_rows(lock, segment, rows, manifest.origins[rows[0].origin]);
  }
}

void TierPort::adopt_rows(WriteLock& lock, SegmentId segment, std::span<const Row> rows,
                          const Origin& origin) {
  // How many rows ahead it asks for the hash table, so that the cache misses overlap.
  constexpr size_t kAhead = 8;
  const auto& [space, label] = origin;
  const Names::Hold names = catalog_.hold_names(catalog_.tenants.of_space(space), space, label);
  const Index& index = catalog_.index;
  const uint64_t now = core_.clock();
  EntryId last = kNoEntry;
  for (size_t i = 0, asked = 0; i < rows.size(); ++i, lock.step()) {
    for (; asked < std::min(rows.size(), i + kAhead); ++asked) {
      index.prefetch(names.space(), rows[asked].key);
    }
    const Row& row = rows[i];
    const bool expired = label.ttl_ms > 0 && row.used_ms + label.ttl_ms <= now;
    if (expired || row.size == 0 || Arena::footprint(row.size) > catalog_.arena.capacity())
      continue;
    EntryId parent = kNoEntry;
    if (row.has_parent != 0) {
      // A block often follows its parent, and then needs no search.
      const bool follows = index.is_named(index[last], names.space(), row.parent);
      parent = follows ? last : index.find(names.space(), row.parent);
    }
    if (index.room() == 0 || (row.has_parent != 0 && parent == kNoEntry) ||
        index.find(names.space(), row.key) != kNoEntry) {
      merge_row(segment, row, names, now);
      continue;
    }
    const ColdCopy copy{
        {segment, row.offset, row.length}, row.codec, catalog_.segments.at(segment).tier};
    last = catalog_.add_cold(names, row.key, parent, row.size, std::min(row.used_ms, now), copy);
  }
}

// While volumes load, a get may have read a copy that was evicted and then put anew in `segment`.
void TierPort::drop_if_superseded(EntryId id, SegmentId segment) {
  const Index& index = catalog_.index;
  const Entry& entry = index[id];
  if (!entry.has_location() || index.details(entry).expects_row) return;
  const bool in_use = entry.resident() || index.details(entry).pins.count() > 0;
  const auto& segments = catalog_.segments;
  if (in_use && segments.at(index.segment_of(entry)).serial < segments.at(segment).serial) {
    catalog_.drop(id, LookupOutcome::kEvicted);
  }
}

// This is for a row whose key is known already, whose parent is not, or that must evict.
void TierPort::merge_row(SegmentId segment, const Row& row, const Names::Hold& names,
                         uint64_t now_ms) {
  drop_if_superseded(catalog_.index.find(names.space(), row.key), segment);
  const ScopedPin parent(
      catalog_, row.has_parent != 0 ? catalog_.pin_or_create(names, row.parent) : kNoEntry);
  const ScopedPin block(catalog_, catalog_.pin_or_create(names, row.key));
  Entry& entry = catalog_.index[block.id()];
  if (block.id() == kNoEntry) return;
  const auto& segments = catalog_.segments;
  if (entry.has_location() &&
      segments.at(catalog_.index.segment_of(entry)).serial > segments.at(segment).serial) {
    return;
  }
  if (catalog_.index.details(entry).expects_row && catalog_.index.size_of(entry) == row.size &&
      catalog_.index.label_id(entry) == names.label()) {
    return catalog_.set_location(block.id(), {segment, row.offset, row.length}, row.codec);
  }
  // Anything else that is in DRAM or on its way there may be another put's bytes, and stays.
  if (entry.resident() ||
      (catalog_.index.is_ordered(entry) && catalog_.index.details(entry).pins.count() > 1))
    return;
  catalog_.clear_location(block.id(), LookupOutcome::kEvicted);
  catalog_.attach(block.id(), parent.id());
  catalog_.index.relabel(block.id(), names.label());
  catalog_.index.set_size(block.id(), row.size);
  entry.used.set_ms(std::min(row.used_ms, now_ms));
  catalog_.set_location(block.id(), {segment, row.offset, row.length}, row.codec);
}

template <typename Visit>
void TierPort::for_each_live(SegmentId segment, ManifestView manifest, Visit visit) {
  WriteLock lock(core_.lock);
  const uint64_t now = core_.clock();
  const Index& index = catalog_.index;
  std::array<Key, Index::kGroup> keys{};
  for (size_t first = 0; first < manifest.rows.size();) {
    const std::span<const Row> rows = same_origin(manifest.rows.subspan(first), keys.size());
    std::ranges::transform(rows, keys.begin(), &Row::key);
    const auto space = rows[0].origin < manifest.origins.size()
                           ? index.names.find_space(manifest.origins[rows[0].origin].space)
                           : std::nullopt;
    // A visit may end an entry but makes none, so the ids hold until the lock is yielded.
    const Index::IdGroup ids = index.find_group(space, Keys(keys).first(rows.size()));
    for (size_t i = 0; i < rows.size(); ++i) {
      const Entry& entry = index[ids[i]];
      if (entry.has_location() &&
          index.cold_copy(entry).location == Location{segment, rows[i].offset, rows[i].length} &&
          !catalog_.expire_if_due(ids[i], now)) {
        visit(first + i, ids[i]);
      }
    }
    for (const size_t end = first + rows.size(); first < end; ++first) lock.step();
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
          {i, {space, index.label_of(entry)}, entry.resident(), catalog_.index.segment_of(entry)});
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

uint64_t TierPort::index_bytes() {
  const ReadLock lock(core_.lock);
  return catalog_.index.bytes();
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
      {"loading_bytes", core_.loads.bytes()},
      {"prefetch_queued_blocks", core_.loads.queued_prefetches()},
      {"prefetched_blocks_total", core_.loads.prefetched()},
      {"prefetch_used_blocks_total", totals.prefetches_used},
      {"prefetch_wasted_blocks_total", totals.prefetches_wasted},
      {"unwritten_blocks_total", core_.dirty.losses()},
      {"cold_evicted_blocks_total", totals.trimmed},
  };
}

}  // namespace ctxmem
