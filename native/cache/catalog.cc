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
  if (index[id].resident()) dram_.make_newest(id);
  if (index[id].has_location()) cold_.make_newest(id);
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
  index.expand(id).pins.pin();
  totals.pins.fetch_add(1, std::memory_order_relaxed);
}

// Every decision that depends on an entry's pins asks here. A reader that then unpins the entry
// sees the flag, and calls unpin() to do what was put off.
bool Catalog::must_await_pins(EntryId id) {
  const EntryDetails& details = index.details(id);
  const bool pinned = details.pins.count() > 0;
  if (details.unpin_awaited != pinned) index.expand(id).unpin_awaited = pinned;
  return pinned;
}

void Catalog::unpin(EntryId id) {
  const Entry& entry = index[id];
  const EntryDetails& details = index.details(entry);
  check(details.pins.count() > 0);
  details.pins.unpin();
  totals.pins.fetch_sub(1, std::memory_order_relaxed);
  // Nothing is put off for a block that stays in DRAM, so a get that has waited for its load can
  // release it under a ReadLock.
  if (details.pins.count() > 0 && entry.named() && entry.resident() &&
      !entry.used.has(LastUse::demoted(Order::kDram))) {
    return;
  }
  if (must_await_pins(id)) return;
  cold_.reconsider(id);
  if (!entry.named() || !(entry.resident() || details.stand_in)) return leave_dram(id);
  dram_.reconsider(id);
  evict_demoted(id);
}

void Catalog::touch_in_dram(EntryId id) {
  EntryDetails& details = index.expand(id);
  if (details.in_dram_order) return dram_.make_newest(id);
  details.in_dram_order = true;
  dram_.insert(id);
}

void Catalog::demote(EntryId id, bool everywhere) {
  index[id].cold.prefetch_queued = false;
  if (everywhere) cold_.demote(id);
  dram_.demote(id);
  evict_demoted(id);
}

// Takes a demoted leaf that has a cold copy out of DRAM, and then its ancestors in the same way.
void Catalog::evict_demoted(EntryId id) {
  for (;;) {
    Entry& entry = index[id];
    if (!entry.used.has(LastUse::demoted(Order::kDram)) ||
        index.children(entry, Order::kDram) > 0 || must_await_pins(id) || !has_cold_copy(entry)) {
      return;
    }
    leave_dram(std::exchange(id, entry.parent()));
  }
}

void Catalog::attach(EntryId id, EntryId parent) {
  Entry& entry = index[id];
  debug_check(index.details(entry).pins.count() > 0);
  if (index.details(entry).stand_in) leave_dram(id);  // its link skipped the blocks in between
  // Keys are arbitrary, so puts can describe a cycle, whose blocks could never be evicted.
  if (!index.is_ordered(entry) && parent != kNoEntry && parent != id &&
      (!index.has_children(entry) || roots_.root_of(parent) != id)) {
    index.set_parent(id, parent);
  }
  touch_in_dram(id);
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
  check(entry.named() && !entry.stored());
  index.relabel(id, label);
  index.expand(id).run = run;
  index.set_size(id, size);
  index.set_resident(id, true);
  index.expand(id).stand_in = false;
  entry.used.set(LastUse::kPromising, index[entry.parent()].used.has(LastUse::kPromising));
  entry.used.set_ms(now_ms);
  touch_in_dram(id);
  charge(id, 1);
}

void Catalog::charge(EntryId id, int sign) {
  const Entry& entry = index[id];
  if (!entry.resident() && !entry.has_location()) return;
  const LabelId label = index.label_id(entry);
  const Names::LabelRecord& record = index.names.record(label);
  const BlockSummary block = index.summary(entry);
  if (entry.named()) index.names.count(label, block, sign);
  Account& owner = tenants[record.tenant];
  const int64_t bytes = sign * int64_t{block.size};
  owner.blocks += sign;
  owner.bytes += bytes;
  if (block.resident) {
    owner.dram_blocks += sign;
    owner.dram_bytes += bytes;
    owner.dram_footprint += sign * Arena::footprint(block.size);
  }
  if (block.cold_tier) {
    owner.cold_blocks[static_cast<size_t>(*block.cold_tier)] += sign;
    owner.cold_bytes[static_cast<size_t>(*block.cold_tier)] += bytes;
    owner.cold_footprint += sign * (block.size + kRowOverhead + record.origin_overhead);
  }
}

// A block without a name is no longer listed, but its tenant pays for it until it has gone.
void Catalog::unname(EntryId id) {
  const Entry& entry = index[id];
  if (entry.stored()) index.names.count(index.label_id(entry), index.summary(entry), -1);
  if (records && index[id].named()) {
    index.details(id).purged ? records->mark_purged(record_ids(id))
                             : records->erase(record_ids(id));
  }
  index.unname(id);
}

void Catalog::remember_ghost(EntryId id, LookupOutcome why) {
  const Entry& entry = index[id];
  if (entry.stored()) ghosts.note(ghosts.stamp_of(index.space_of(entry)), entry.key, why);
}

void Catalog::drop(EntryId id, LookupOutcome why) {
  remember_ghost(id, why);
  totals.held_drops += index.details(id).held ? 1 : 0;
  pin(id);
  unname(id);
  clear_location(id, why);
  unpin(id);
}

bool Catalog::begin_load(EntryId id) {
  Entry& entry = index[id];
  check(entry.has_location() && !entry.resident() && !index.details(entry).loading);
  const auto run = allocate(index.tenant_of(id), index.size_of(entry));
  if (!run) return false;
  index.expand(id).run = *run;
  index.expand(id).loading = true;
  pin(id);
  touch_in_dram(id);
  return true;
}

void Catalog::end_load(EntryId id, bool filled) {
  Entry& entry = index[id];
  debug_check(index.details(entry).loading && !entry.resident());
  index.expand(id).loading = false;
  charge(id, -1);
  index.set_resident(id, filled);
  charge(id, 1);
  entry.set_suspect(!filled);
  if (filled) {
    touch_in_dram(id);
  } else {
    free_run(id);
  }
  unpin(id);
}

void Catalog::free_run(EntryId id) {
  Entry& entry = index[id];
  index.details(entry).pins.set_partly_read(false);
  totals.prefetches_wasted += index.details(entry).pins.take_prefetched() ? 1 : 0;
  if (!index.details(entry).purged) {
    if (records) records->erase(record_ids(id));
    return arena.free(index.details(entry).run, index.size_of(entry));
  }
  purged_runs.push_back({index.details(entry).run, index.size_of(entry),
                         records ? records->take_purged(id) : RecordTable::kNone});
}

void Catalog::leave_dram(EntryId id) {
  EntryDetails& details = index.expand(id);
  if (index[id].resident()) {
    debug_check(details.pins.count() == 0);
    free_run(id);
    charge(id, -1);
    index.set_resident(id, false);
    charge(id, 1);
  }
  if (details.in_dram_order) dram_.erase(id);
  details.in_dram_order = details.stand_in = details.expects_row = false;
  detach_if_unordered(id);
}

void Catalog::detach_if_unordered(EntryId id) {
  const Entry& entry = index[id];
  if (index.is_ordered(entry)) return index.compact_if_idle(id);
  const EntryId parent = entry.parent();
  if (parent != kNoEntry) roots_.forget(id, index.has_children(entry));
  index.set_parent(id, kNoEntry);
  collect(id);
  if (parent != kNoEntry) collect(parent);
}

void Catalog::collect(EntryId id) {
  const Entry& entry = index[id];
  if (index.is_ordered(entry) || index.has_children(entry) || must_await_pins(id)) return;
  --account(id).entries;
  index.destroy(id);
}

}  // namespace ctxmem
