// The Catalog's choice of what goes: first the tenant, then that tenant's least valued leaf.
#include "cache/catalog.h"

namespace ctxmem {

using Verdict = LeafLru::Verdict;

// An entry with its hash slot and a short label of its own, roughly.
constexpr uint64_t kEntryCost = 256;
// So that the smallest quota still holds a few blocks with the longest names.
constexpr uint64_t kLeastMetadata = 64 * kKiB;

void Catalog::set_priority(const Priority& priority) {
  dram_.set_priority(priority);
  cold_.set_priority(priority);
}

bool Catalog::has_blocks_of(ChainId chain) const {
  return dram_.lists_any_of(chain) || cold_.lists_any_of(chain);
}

EntryId Catalog::cold_victim(TenantId tenant, bool own_put) {
  const auto judge = [&](EntryId id) WRITES_INDEX {
    const bool stays = must_await_pins(id) || index.children(index[id], Order::kCold) > 0;
    return stays ? Verdict::kStays : Verdict::kGoes;
  };
  const auto least = [&](const auto& all) USES_POLICY { return chains.least(all, own_put); };
  return cold_.victim(tenant, judge, least, steps_left_);
}

EntryId Catalog::dram_victim(TenantId tenant, bool own_put) {
  // A block with a cold copy breaks no prefix, so one larger than DRAM can stream through.
  const auto judge = [&](EntryId id) WRITES_INDEX {
    const Entry& entry = index[id];
    if (must_await_pins(id)) return Verdict::kStays;
    if (index.children(entry, Order::kDram) == 0) return Verdict::kGoes;
    return entry.has_location() ? Verdict::kLastResort : Verdict::kStays;
  };
  const auto least = [&](const auto& all) USES_POLICY { return chains.least(all, own_put); };
  return dram_.victim(tenant, judge, least, steps_left_);
}

void Catalog::evict(EntryId id) {
  count_eviction_steps();
  account(id).traffic.evicted += index[id].resident() ? 1 : 0;
  if (!index[id].has_location()) remember_ghost(id, LookupOutcome::kEvicted);
  leave_dram(id);
}

// Returns the victim, or a block of the same tenant to go in its place; see LayeredReads.
EntryId Catalog::spare_partly_read(TenantId tenant, EntryId victim) {
  if (!index.details(victim).pins.partly_read() || !has_cold_copy(index[victim])) return victim;
  LayeredReads& reads = tenants[tenant].layered_reads;
  if (!reads.is_under_way(index[victim].used.ms())) return victim;
  reads.note_crowding();
  for (size_t left = kStepsPerCall; left > 0 && reads.earliest_loaded() != kNoEntry; --left) {
    const EntryId id = reads.earliest_loaded();
    const Entry& entry = index[id];
    const EntryDetails& details = index.details(entry);
    const bool own = index.tenant_of(id) == tenant && !details.held;
    // Its get has not ended yet, and those of the later ones are unlikely to have.
    if (own && details.pins.count() > 0) break;
    reads.pop_loaded();
    if (own && entry.resident() && has_cold_copy(entry)) return id;
  }
  return victim;
}

bool Catalog::evict_one(TenantId taker) {
  // Without a cold tier an evicted block is lost, so nobody takes from a tenant with less.
  const EntryId id = tenants.take_fairly(
      [](const Account& account) { return account.dram_footprint + account.reserved_bytes; },
      segments.empty() ? std::optional(taker) : std::nullopt,
      [&](TenantId tenant)
          WRITES_INDEX { return spare_partly_read(tenant, dram_victim(tenant, tenant == taker)); });
  if (id != kNoEntry) evict(id);
  return id != kNoEntry;
}

bool Catalog::free_an_entry(TenantId taker, uint64_t Usage::* use) {
  bool cold = false;
  const EntryId id =
      tenants.take_fairly([use](const Account& account) { return account.*use; }, taker,
                          [&](TenantId tenant) WRITES_INDEX {
                            if (tenants[tenant].*use == 0) return kNoEntry;
                            const EntryId coldest = cold_victim(tenant, tenant == taker);
                            cold = coldest != kNoEntry;
                            return cold ? coldest : dram_victim(tenant, tenant == taker);
                          });
  if (id == kNoEntry) return false;
  totals.trimmed += cold ? 1 : 0;
  count_eviction_steps();
  cold ? drop(id, LookupOutcome::kEvicted) : evict(id);
  return true;
}

bool Catalog::make_room_for_entry(TenantId tenant) {
  steps_left_ = kStepsPerCall;
  return index.room() > 0 || free_an_entry(tenant, &Usage::entries);
}

bool Catalog::fit_quota(TenantId tenant, size_t size) {
  steps_left_ = kStepsPerCall;
  const Account& owner = tenants[tenant];
  const uint64_t quota = owner.allowance.quota;
  if (quota > 0 && size > quota) return false;
  while (index.names.total_cost() > max_name_bytes_) {
    if (free_an_entry(tenant, &Usage::name_bytes)) continue;
    if (was_interrupted() || owner.name_bytes > owner.part_of(max_name_bytes_)) return false;
    break;
  }
  const auto over_quota = [&] {
    return owner.bytes + owner.reserved_bytes + size > quota ||
           owner.entries * kEntryCost + owner.name_bytes > std::max(quota, kLeastMetadata);
  };
  while (quota > 0 && over_quota()) {
    // A cold leaf may have children that are only in DRAM.
    EntryId id = cold_victim(tenant, true);
    if (id == kNoEntry || index.has_children(index[id])) id = dram_victim(tenant, true);
    if (id == kNoEntry || index.has_children(index[id])) return false;
    totals.trimmed += index[id].has_location() ? 1 : 0;
    account(id).traffic.evicted += index[id].resident() ? 1 : 0;
    count_eviction_steps();
    drop(id, LookupOutcome::kEvicted);
  }
  return true;
}

uint64_t Catalog::trim_one() {
  steps_left_ = kStepsPerCall;
  const EntryId id = tenants.take_fairly(
      [](const Account& account) { return account.cold_footprint; }, std::nullopt,
      [&](TenantId tenant) WRITES_INDEX { return cold_victim(tenant, false); });
  if (id == kNoEntry) return 0;
  const Entry& entry = index[id];
  // Its parent is likely to go next.
  index.prefetch(index.space_id(entry), index[entry.parent()].key);
  const uint64_t freed = index.cold_copy(entry).location.length + cold_overhead_of(entry);
  ++totals.trimmed;
  clear_location(id, LookupOutcome::kEvicted);
  return freed;
}

}  // namespace ctxmem
