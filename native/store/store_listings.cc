// The Store's listings of what it holds. They read totals that the index keeps, and never entries.
#include "store/store.h"

namespace ctxmem {

Store::Listing Store::list(const BlockFilter& filter, GroupPosition after, size_t most) {
  if (filter.session || filter.salt || filter.spaces) return list_matching(filter, after, most);
  return list_largest(filter.tenant, after, most);
}

// Merges the tenants' orders of size, with a heap that holds the next group of each.
Store::Listing Store::list_largest(const std::optional<std::string>& tenant, GroupPosition after,
                                   size_t most) {
  Listing listing;
  std::vector<std::pair<GroupPosition, TenantId>> next;
  const auto later = [](const auto& a, const auto& b) { return b.first < a.first; };
  PolicyLock lock(core_.lock);
  Names& names = catalog_.index.names;
  const auto push_next = [&](TenantId id, GroupPosition behind) USES_POLICY {
    const Groups::BySize& order = names.groups().by_size()[id];
    if (const auto found = order.upper_bound(behind); found != order.end()) {
      next.emplace_back(*found, id);
      std::ranges::push_heap(next, later);
    }
  };
  for (size_t id = 0; id < names.groups().by_size().size(); ++id) {
    lock.step();
    if (tenant && catalog_.tenants.find(*tenant) != id) continue;
    listing.total += names.groups().by_size()[id].size();
    push_next(static_cast<TenantId>(id), after);
  }
  while (!next.empty() && listing.groups.size() < most) {
    std::ranges::pop_heap(next, later);
    const auto [position, id] = next.back();
    next.pop_back();
    // The group may have changed while others had the lock.
    if (names.groups().by_size()[id].contains(position)) {
      const Groups::Group& group = names.groups()[position.id];
      const std::string& space = *names.space(names.space_of(group.label)).name;
      // Tenants past the limit share an account, but must not see each other's groups.
      if (!tenant || tenant == catalog_.tenants.name_in(space)) {
        listing.groups.push_back({space, names.label(group.label).session, group.totals, position});
      }
    }
    push_next(id, position);
    lock.step();
  }
  return listing;
}

// Keeps the page in a heap whose top is its smallest group, so memory does not grow with the store.
Store::Listing Store::list_matching(const BlockFilter& filter, GroupPosition after, size_t most) {
  Listing listing;
  const auto earlier = [](const Group& a, const Group& b) { return a.position < b.position; };
  Group group;
  const auto end_group = [&] {
    if (group.totals.blocks == 0) return;
    ++listing.total;
    group.position.bytes = group.totals.bytes;
    if (!(after < group.position)) return;
    listing.groups.push_back(group);
    std::ranges::push_heap(listing.groups, earlier);
    if (listing.groups.size() <= most) return;
    std::ranges::pop_heap(listing.groups, earlier);
    listing.groups.pop_back();
  };
  ReadLock lock(core_.lock);
  const Names& names = catalog_.index.names;
  std::optional<Names::LabelKey> key;
  while (const auto label = core_.next_label(lock, filter, key)) {
    const std::string& space = *names.space(key->space).name;
    if (space != group.space || key->label.session != group.session) {
      end_group();
      group = {space, key->label.session, {}, {0, names.record(*label).group}};
    }
    group.totals += names.record(*label).totals;
    lock.yield();
  }
  end_group();
  std::ranges::sort_heap(listing.groups, earlier);
  return listing;
}

BlockTotals Store::totals(const BlockFilter& filter) {
  BlockTotals sum;
  ReadLock lock(core_.lock);
  std::optional<Names::LabelKey> key;
  while (const auto label = core_.next_label(lock, filter, key)) {
    sum += catalog_.index.names.record(*label).totals;
    lock.yield();
  }
  return sum;
}

}  // namespace ctxmem
