// The Catalog's choice of what goes: first the tenant, then that tenant's least valued leaf.
#include "store/catalog.h"

namespace ctxmem {

using Verdict = LeafLru::Verdict;

EntryId Catalog::cold_victim(TenantId tenant, bool own_put) {
  const auto judge = [](const Entry& entry) {
    return entry.pins == 0 && entry.cold.children == 0 ? Verdict::kGoes : Verdict::kStays;
  };
  return cold_.victim(tenant, judge, [&](const auto& all) { return chains.least(all, own_put); });
}

EntryId Catalog::dram_victim(TenantId tenant, bool own_put) {
  // A block with a cold copy breaks no prefix, so one larger than DRAM can stream through.
  const auto judge = [](const Entry& entry) {
    if (entry.pins > 0) return Verdict::kStays;
    if (entry.dram.children == 0) return Verdict::kGoes;
    return entry.cold.member ? Verdict::kLastResort : Verdict::kStays;
  };
  return dram_.victim(tenant, judge, [&](const auto& all) { return chains.least(all, own_put); });
}

void Catalog::evict(EntryId id) {
  account(id).traffic.evicted += index[id].resident ? 1 : 0;
  if (!index[id].cold.member) note_departure(id, Fate::kEvicted);
  leave_dram(id);
}

bool Catalog::evict_one(TenantId taker) {
  // Without a cold tier an evicted block is lost, so nobody takes from a tenant with less.
  const EntryId id = tenants.take_fairly(
      [](const Account& account) { return account.dram_bytes + account.reserved_bytes; },
      segments.empty() ? std::optional(taker) : std::nullopt,
      [&](TenantId tenant) { return dram_victim(tenant, tenant == taker); });
  if (id != kNoEntry) evict(id);
  return id != kNoEntry;
}

bool Catalog::free_an_entry(TenantId taker) {
  bool cold = false;
  const EntryId id =
      tenants.take_fairly([](const Account& account) { return account.entries; }, taker,
                          [&](TenantId tenant) {
                            const EntryId coldest = cold_victim(tenant, tenant == taker);
                            cold = coldest != kNoEntry;
                            return cold ? coldest : dram_victim(tenant, tenant == taker);
                          });
  if (id == kNoEntry) return false;
  totals_.trimmed += cold ? 1 : 0;
  cold ? drop(id, Fate::kEvicted) : evict(id);
  return true;
}

bool Catalog::fit_quota(TenantId tenant, size_t size) {
  const Account& owner = tenants[tenant];
  const uint64_t quota = owner.allowance.quota;
  if (quota > 0 && size > quota) return false;
  while (quota > 0 && owner.bytes + owner.reserved_bytes + size > quota) {
    // A cold leaf may have children that are only in DRAM.
    EntryId id = cold_victim(tenant, true);
    if (id == kNoEntry || index[id].has_children()) id = dram_victim(tenant, true);
    if (id == kNoEntry || index[id].has_children()) return false;
    totals_.trimmed += index[id].cold.member ? 1 : 0;
    account(id).traffic.evicted += index[id].resident ? 1 : 0;
    drop(id, Fate::kEvicted);
  }
  return true;
}

uint64_t Catalog::trim(uint64_t stored_bytes) {
  uint64_t freed = 0;
  while (freed < stored_bytes) {
    const EntryId id =
        tenants.take_fairly([](const Account& account) { return account.cold_bytes; }, std::nullopt,
                            [&](TenantId tenant) { return cold_victim(tenant, false); });
    if (id == kNoEntry) break;
    freed += index[id].location.length;
    ++totals_.trimmed;
    clear_location(id, Fate::kEvicted);
  }
  return freed;
}

}  // namespace ctxmem
