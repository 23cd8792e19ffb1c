#include "cache/catalog.h"

#include <algorithm>

namespace ctxmem {
namespace {

// Up to this share of the arena is left free so that blocks can stay in one piece.
constexpr size_t kSlackDivisor = 64;

}  // namespace

Catalog::Catalog(Settings settings)
    : arena(settings.capacity, settings.dram_fd),
      records(arena.file().persistent() ? std::make_unique<BlockRecords>(arena) : nullptr),
      tenants(std::move(settings.tenant_of), settings.capacity),
      index(settings.max_entries),
      chains(std::move(settings.retention), settings.capacity, settings.max_entries, *this),
      ghosts(settings.ghost_entries),
      max_name_bytes_(settings.max_name_bytes) {}

bool Catalog::expire_if_due(EntryId id, uint64_t now_ms) {
  if (!index[id].stored() || !has_expired(index[id], now_ms)) return false;
  ++account(id).traffic.expired;
  drop(id, LookupOutcome::kExpired);
  return true;
}

bool Catalog::use(EntryId id, ChainId chain, uint64_t now_ms) {
  if (expire_if_due(id, now_ms) || !is_available(index[id], now_ms)) return false;
  index[id].used.record(now_ms, 0);
  index[id].chain = chain;
  if (index[id].resident) dram_.make_newest(id);
  if (index[id].cold.member) cold_.make_newest(id);
  return true;
}

void Catalog::make_newest(std::span<const EntryId> ids) {
  dram_.make_newest(ids);
  if (!segments.empty()) cold_.make_newest(ids);
}

EntryId Catalog::pin_or_create(const Names::Hold& names, const Key& key) {
  EntryId id = index.find(names.space(), key);
  if (id == kNoEntry) {
    const TenantId tenant = index.names.space(names.space()).tenant;
    for (steps_left_ = SIZE_MAX; index.room() == 0;) {
      if (!free_an_entry(tenant, &Usage::entries)) return kNoEntry;
    }
    id = index.create(key, names.label());
    ++tenants[tenant].entries;
  }
  pin(id);
  return id;
}

void Catalog::pin(EntryId id) {
  index[id].pins.pin();
  totals.pins.fetch_add(1, std::memory_order_relaxed);
}

// Every decision that depends on an entry's pins asks here. A reader that then unpins the entry
// sees the flag, and calls unpin() to do what was put off.
bool Catalog::must_await_pins(Entry& entry) {
  entry.unpin_awaited = entry.pins.count() > 0;
  return entry.unpin_awaited;
}

void Catalog::unpin(EntryId id) {
  Entry& entry = index[id];
  check(entry.pins.count() > 0);
  entry.pins.unpin();
  totals.pins.fetch_sub(1, std::memory_order_relaxed);
  if (must_await_pins(entry)) return;
  cold_.reconsider(id);
  if (!entry.named || !(entry.resident || entry.stand_in)) return leave_dram(id);
  dram_.reconsider(id);
  evict_demoted(id);
}

void Catalog::demote(EntryId id, bool everywhere) {
  index[id].prefetch_queued = false;
  if (everywhere) cold_.demote(id);
  dram_.demote(id);
  evict_demoted(id);
}

// Takes a demoted leaf that has a cold copy out of DRAM, and then its ancestors in the same way.
void Catalog::evict_demoted(EntryId id) {
  for (;;) {
    Entry& entry = index[id];
    if (!entry.used.has(LastUse::demoted(Order::kDram)) || entry.dram.children > 0 ||
        must_await_pins(entry) || !has_cold_copy(entry)) {
      return;
    }
    leave_dram(std::exchange(id, entry.parent));
  }
}

void Catalog::attach(EntryId id, EntryId parent) {
  Entry& entry = index[id];
  debug_check(entry.pins.count() > 0);
  if (entry.stand_in) leave_dram(id);  // its link skipped the blocks in between
  if (!entry.ordered() && parent != kNoEntry && parent != id) {
    // Keys are arbitrary, so puts can describe a cycle, whose blocks could never be evicted.
    if (entry.has_children()) known_ = {parent, root_of(parent)};
    if (known_.root != id) entry.parent = parent;
  }
  if (entry.parent != kNoEntry && entry.parent == known_.of) known_.of = id;
  dram_.touch(id);
}

EntryId Catalog::root_of(EntryId id) const {
  if (id == known_.of) return known_.root;
  while (index[id].parent != kNoEntry) id = index[id].parent;
  return id;
}

std::optional<Arena::Run> Catalog::allocate(TenantId tenant, size_t size) {
  const size_t needed = Arena::footprint(size);
  steps_left_ = kStepsPerCall;
  do {
    if (const auto run = arena.allocate_whole(size)) return run;
  } while (arena.free_bytes() < needed + arena.capacity() / kSlackDivisor && evict_one(tenant));
  if (arena.free_bytes() < needed) return std::nullopt;
  return arena.allocate_pieces(size);
}

void Catalog::fill(EntryId id, Arena::Run run, uint32_t size, LabelId label, uint64_t now_ms) {
  Entry& entry = index[id];
  check(entry.named && !entry.stored());
  index.relabel(id, label);
  entry.run = run;
  entry.size = size;
  entry.resident = true;
  entry.stand_in = false;
  entry.used.set(LastUse::kPromising, index[entry.parent].used.has(LastUse::kPromising));
  entry.used.set_ms(now_ms);
  dram_.touch(id);
  charge(id, 1);
}

void Catalog::charge(EntryId id, int sign) {
  const Entry& entry = index[id];
  if (!entry.resident && !entry.cold.member) return;
  if (entry.named) index.names.count(entry, sign);
  Account& owner = account(id);
  const int64_t bytes = sign * int64_t{entry.size};
  owner.blocks += sign;
  owner.bytes += bytes;
  if (entry.resident) {
    owner.dram_blocks += sign;
    owner.dram_bytes += bytes;
    owner.dram_footprint += sign * Arena::footprint(entry.size);
  }
  if (entry.cold.member) {
    owner.cold_blocks[entry.tier_bits] += sign;
    owner.cold_bytes[entry.tier_bits] += bytes;
    owner.cold_footprint += sign * (entry.size + cold_overhead_of(entry));
  }
}

// A block without a name is no longer listed, but its tenant pays for it until it has gone.
void Catalog::unname(EntryId id) {
  if (index[id].stored()) index.names.count(index[id], -1);
  if (records && index[id].named) {
    index[id].purged ? records->mark_purged(record_ids(id)) : records->erase(record_ids(id));
  }
  index.unname(id);
}

void Catalog::remember_ghost(EntryId id, LookupOutcome why) {
  const Entry& entry = index[id];
  if (entry.stored()) ghosts.note(ghosts.stamp_of(index.space_of(entry)), entry.key, why);
}

void Catalog::drop(EntryId id, LookupOutcome why) {
  remember_ghost(id, why);
  totals.held_drops += index[id].held ? 1 : 0;
  pin(id);
  unname(id);
  clear_location(id, why);
  unpin(id);
}

bool Catalog::begin_load(EntryId id) {
  Entry& entry = index[id];
  check(entry.cold.member && !entry.resident && !entry.loading);
  const auto run = allocate(index.tenant_of(id), entry.size);
  if (!run) return false;
  entry.run = *run;
  entry.loading = true;
  pin(id);
  dram_.touch(id);
  return true;
}

void Catalog::end_load(EntryId id, bool filled) {
  Entry& entry = index[id];
  debug_check(entry.loading && !entry.resident);
  entry.loading = false;
  charge(id, -1);
  entry.resident = filled;
  charge(id, 1);
  entry.suspect = !filled;
  if (filled) {
    dram_.touch(id);
  } else {
    free_run(id);
  }
  unpin(id);
}

void Catalog::free_run(EntryId id) {
  Entry& entry = index[id];
  totals.prefetches_wasted += entry.pins.take_prefetched() ? 1 : 0;
  if (!entry.purged) {
    if (records) records->erase(record_ids(id));
    return arena.free(entry.run, entry.size);
  }
  purged_runs.push_back(
      {entry.run, entry.size, records ? records->take_purged(id) : RecordTable::kNone});
}

void Catalog::leave_dram(EntryId id) {
  Entry& entry = index[id];
  if (entry.resident) {
    debug_check(entry.pins.count() == 0);
    free_run(id);
  }
  charge(id, -1);
  entry.resident = entry.stand_in = entry.expects_row = false;
  charge(id, 1);
  dram_.erase(id);
  detach_if_unordered(id);
}

void Catalog::detach_if_unordered(EntryId id) {
  Entry& entry = index[id];
  if (entry.ordered()) return;
  if (id == known_.of || entry.has_children()) known_ = {};
  const EntryId parent = std::exchange(entry.parent, kNoEntry);
  collect(id);
  if (parent != kNoEntry) collect(parent);
}

void Catalog::collect(EntryId id) {
  Entry& entry = index[id];
  if (entry.ordered() || entry.has_children() || must_await_pins(entry)) return;
  if (id == known_.root) known_ = {};
  --account(id).entries;
  index.destroy(id);
}

}  // namespace ctxmem
