// The Store's counters.
#include "store/store.h"

namespace ctxmem {
namespace {

Store::Counters counters_of(const Usage& account) {
  const Traffic& traffic = account.traffic;
  Store::Counters counters{
      {"blocks", account.blocks},
      {"bytes", account.bytes},
      {"dram_blocks", account.dram_blocks},
      {"dram_bytes", account.dram_bytes},
      {"pinned_bytes", account.pinned_bytes},
      {"evicted_blocks_total", traffic.evicted},
      {"expired_blocks_total", traffic.expired},
      {"get_hit_blocks_total", traffic.hits},
      {"get_bytes_total", traffic.hit_bytes},
      {"saved_tokens_total", traffic.hit_tokens},
      {"get_missed_blocks_total", traffic.misses},
      {"get_cold_blocks_total", traffic.cold_hits},
      {"get_unreadable_blocks_total", traffic.unreadable},
      {"get_late_blocks_total", traffic.late},
      {"put_stored_blocks_total", traffic.stored},
      {"put_duplicate_blocks_total", traffic.duplicates},
      {"put_bytes_total", traffic.stored_bytes},
  };
  const auto add_part = [&](const std::string& whole, const char* part, uint64_t count) {
    counters[whole] += count;
    counters[whole + '.' + part] = count;
  };
  for (size_t i = 0; i < kOutcomeNames.size(); ++i) {
    const bool hit = is_hit(static_cast<LookupOutcome>(i));
    counters["lookup_blocks_total"] += traffic.lookups.blocks[i];
    add_part(hit ? "lookup_hit_blocks_total" : "lookup_missed_blocks_total", kOutcomeNames[i],
             traffic.lookups.blocks[i]);
  }
  for (size_t i = 0; i < kRejectReasonNames.size(); ++i) {
    add_part("put_refused_blocks_total", kRejectReasonNames[i], traffic.refused[i]);
  }
  return counters;
}

}  // namespace

// Returns copies, so that requests need not wait while the counters' names are made.
std::vector<std::pair<std::string, Usage>> Store::usages() {
  std::vector<std::pair<std::string, Usage>> usages;
  PolicyLock lock(core_.lock);
  for (const auto& [name, id] : catalog_.tenants.all()) {
    usages.emplace_back(name, static_cast<const Usage&>(catalog_.tenants[id]));
    lock.step();
  }
  return usages;
}

std::map<std::string, Store::Counters> Store::tenant_counters() {
  std::map<std::string, Counters> all;
  for (const auto& [tenant, usage] : usages()) {
    all[tenant] = counters_of(usage);
    all[tenant]["quota_bytes"] = usage.allowance.quota;
  }
  return all;
}

Store::Counters Store::tier_usage(std::string_view tenant) {
  const PolicyLock lock(core_.lock);
  const auto id = catalog_.tenants.find(tenant);
  if (!id) return {};
  const Usage& usage = catalog_.tenants[*id];
  Counters counters{{"dram_blocks", usage.dram_blocks}, {"dram_bytes", usage.dram_bytes}};
  for (size_t tier = 0; tier < kTiers; ++tier) {
    counters[kTierNames[tier] + std::string("_blocks")] = usage.cold_blocks[tier];
    counters[kTierNames[tier] + std::string("_bytes")] = usage.cold_bytes[tier];
  }
  return counters;
}

Store::Counters Store::counters() {
  Counters counters;
  {
    const PolicyLock lock(core_.lock);
    counters = {
        {"dram_capacity_bytes", catalog_.arena.capacity()},
        {"dram_free_bytes", catalog_.arena.free_bytes()},
        {"dram_reserved_bytes", reserved_bytes_},
        {"pins", catalog_.totals.pins - core_.session_pins.pins()},
        {"pinned_sessions", core_.session_pins.sessions()},
        {"chains", catalog_.chains.size()},
        {"index_entries", catalog_.index.size()},
    };
  }
  for (const auto& [tenant, usage] : usages()) {
    for (const auto& [name, value] : counters_of(usage)) counters[name] += value;
  }
  return counters;
}

}  // namespace ctxmem
