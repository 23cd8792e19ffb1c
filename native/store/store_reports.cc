// What the Store says of itself.
#include "store/store.h"

namespace ctxmem {
namespace {

// Copies, so that requests need not wait while the names are made.
std::vector<std::pair<std::string, Usage>> usages_in(Tenants& tenants) {
  std::vector<std::pair<std::string, Usage>> usages;
  for (const auto& [name, id] : tenants.all()) usages.emplace_back(name, tenants[id]);
  return usages;
}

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

std::vector<Store::Group> Store::groups() {
  std::map<std::pair<std::string, Label>, Group> groups;
  Group* group = nullptr;  // neighbours mostly share one
  scan([&](EntryId id) {
    const Entry& entry = catalog_.index[id];
    const std::string& space = catalog_.index.spaces[entry.space];
    const Label& label = catalog_.index.labels[entry.label];
    if (group == nullptr || group->space != space || group->label != label) {
      group = &groups.try_emplace({space, label}, Group{space, label}).first->second;
    }
    ++group->blocks;
    group->bytes += entry.size;
    group->dram_blocks += entry.resident ? 1 : 0;
    if (entry.cold.member) {
      ++group->cold_blocks[static_cast<size_t>(catalog_.segments.at(entry.location.segment).tier)];
    }
    return true;
  });
  std::vector<Group> list;
  list.reserve(groups.size());
  for (auto& named : groups) list.push_back(std::move(named.second));
  return list;
}

std::map<std::string, Store::Counters> Store::tenant_counters() {
  Lock lock(mutex_);
  const auto usages = usages_in(catalog_.tenants);
  lock.unlock();
  std::map<std::string, Counters> all;
  for (const auto& [tenant, usage] : usages) {
    all[tenant] = counters_of(usage);
    all[tenant]["quota_bytes"] = usage.allowance.quota;
  }
  return all;
}

Store::Counters Store::counters() {
  Lock lock(mutex_);
  Counters counters{
      {"dram_capacity_bytes", catalog_.arena.capacity()},
      {"dram_free_bytes", catalog_.arena.free_bytes()},
      {"dram_reserved_bytes", reserved_bytes_},
      {"pins", catalog_.totals().pins - session_pins_.pins()},
      {"pinned_sessions", session_pins_.sessions()},
      {"chains", catalog_.chains.size()},
      {"index_entries", catalog_.index.size()},
  };
  const auto usages = usages_in(catalog_.tenants);
  lock.unlock();
  for (const auto& [tenant, usage] : usages) {
    for (const auto& [name, value] : counters_of(usage)) counters[name] += value;
  }
  return counters;
}

}  // namespace ctxmem
