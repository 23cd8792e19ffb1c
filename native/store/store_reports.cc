// What the Store says of itself.
#include "store/store.h"

namespace ctxmem {
namespace {

Store::Counters counters_of(const Account& account) {
  const Traffic& traffic = account.traffic;
  return {
      {"blocks", account.blocks},
      {"bytes", account.bytes},
      {"dram_blocks", account.dram_blocks},
      {"dram_bytes", account.dram_bytes},
      {"pinned_bytes", account.pinned_bytes},
      {"evicted_blocks_total", traffic.evicted},
      {"expired_blocks_total", traffic.expired},
      {"lookup_blocks_total", traffic.looked_up},
      {"lookup_hit_blocks_total", traffic.lookup_hits},
      {"lookup_cold_blocks_total", traffic.lookup_cold},
      {"get_hit_blocks_total", traffic.hits},
      {"get_missed_blocks_total", traffic.misses},
      {"get_cold_blocks_total", traffic.cold_hits},
      {"get_unreadable_blocks_total", traffic.unreadable},
      {"get_late_blocks_total", traffic.late},
      {"put_stored_blocks_total", traffic.stored},
      {"put_duplicate_blocks_total", traffic.duplicates},
      {"put_declined_blocks_total", traffic.declined},
      {"put_refused_blocks_total", traffic.refused},
  };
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

Store::Counters Store::counters() {
  const Lock lock(mutex_);
  Counters counters{
      {"dram_capacity_bytes", catalog_.arena.capacity()},
      {"dram_free_bytes", catalog_.arena.free_bytes()},
      {"dram_reserved_bytes", reserved_bytes_},
      {"pins", catalog_.totals().pins - holds_.pins()},
      {"pinned_sessions", holds_.sessions()},
      {"chains", catalog_.chains.size()},
      {"index_entries", catalog_.index.size()},
  };
  for (const auto& [tenant, id] : catalog_.tenants.all()) {
    for (const auto& [name, value] : counters_of(catalog_.tenants[id])) counters[name] += value;
  }
  return counters;
}

std::map<std::string, Store::Counters> Store::tenant_counters() {
  const Lock lock(mutex_);
  std::map<std::string, Counters> all;
  for (const auto& [tenant, id] : catalog_.tenants.all()) {
    all[tenant] = counters_of(catalog_.tenants[id]);
    all[tenant]["quota_bytes"] = catalog_.tenants[id].allowance.quota;
  }
  return all;
}

}  // namespace ctxmem
