#include "policy/leaf_lru.h"

namespace ctxmem {

LeafLru::LeafLru(Index& index, Order order) : index_(index), order_(order) { add_list(); }

void LeafLru::insert(EntryId id) {
  const EntryId parent = index_[id].parent();
  if (parent != kNoEntry) index_.count_child(parent, order_, 1);
  link_as_newest(id);
}

void LeafLru::make_newest(EntryId id) {
  debug_check(is_member(index_[id]));
  unlink(id);
  link_as_newest(id);
}

// Blocks that were put or used together mostly lie in a row, which then moves as one piece.
void LeafLru::make_newest(std::span<const EntryId> ids) {
  // How many scattered blocks ahead it asks for their links, so that the cache misses overlap.
  constexpr size_t kAhead = 4;
  for (size_t i = 0; i < ids.size();) {
    const EntryId first = ids[i++];
    if (!index_[first].stored() || !is_member(index_[first])) continue;
    EntryId last = first;
    const ChainId chain = index_[first].chain;
    // What follows a listed member in its list is a listed member too.
    for (const LruNode* at = &node(first); i < ids.size() && ids[i] == at->newer && !at->parked;) {
      Entry& next = index_[ids[i]];
      if (next.chain != chain) break;
      at = &node(next);
      last = ids[i++];
    }
    if (last == first) {
      if (i + kAhead < ids.size()) __builtin_prefetch(&index_.details(ids[i + kAhead]).dram);
      make_newest(first);
      continue;
    }
    node(node(first).older).newer = node(last).newer;
    node(node(last).newer).older = node(first).older;
    const EntryId ends = enlist(first);
    node(first).older = node(ends).older;
    node(ends).older = last;
    node(node(first).older).newer = first;
    node(last).newer = ends;
  }
}

void LeafLru::link_as_newest(EntryId id) {
  index_[id].used.set(LastUse::demoted(order_) | LastUse::with_child(order_), false);
  const EntryId ends = enlist(id);
  link(id, node(ends).older, ends);
}

void LeafLru::erase(EntryId id) {
  pass_place_to_parent(id);
  unlink(id);
  node(id).parked = 0;
  Entry& entry = index_[id];
  entry.used.set(LastUse::demoted(order_) | LastUse::with_child(order_), false);
  const EntryId parent = entry.parent();
  if (parent == kNoEntry) return;
  index_.count_child(parent, order_, -1);
  if (index_.children(index_[parent], order_) == 0) reconsider(parent);
}

// If the parent was last used together with this child, the child's place shows how recently.
void LeafLru::pass_place_to_parent(EntryId id) {
  const EntryId parent = index_[id].parent();
  LastUse& used = index_[parent].used;
  if (!used.has(LastUse::with_child(order_)) || !is_member(index_[parent]) || node(id).parked ||
      index_[id].used.ms() < used.ms()) {
    return;
  }
  used.set(LastUse::with_child(order_), false);
  unlink(parent);
  link(parent, node(id).older, id);
}

void LeafLru::reconsider(EntryId id) {
  if (is_member(index_[id]) && node(id).parked) make_oldest(id);
}

void LeafLru::demote(EntryId id) {
  if (!is_member(index_[id])) return;
  pass_place_to_parent(id);
  index_[id].used.set(LastUse::with_child(order_), false);
  index_[id].used.set(LastUse::demoted(order_), true);
  make_oldest(id);
}

// With kNoEntry for a list, the entry is linked only to itself.
void LeafLru::park(EntryId id, EntryId list) {
  unlink(id);
  list == kNoEntry ? link(id, id, id) : link(id, node(list).older, list);
  node(id).parked = 1;
}

// Returns the ends of the list that the entry is about to join.
EntryId LeafLru::enlist(EntryId id) {
  const ChainId chain = index_[id].chain;
  const TenantId tenant = index_.tenant_of(id);
  while (by_tenant_.size() <= tenant) add_tenant();
  List& list = lists_[slot_of(chain)];
  if (chain == kNoChain || list.priority.chain != chain ||
      index_[id].used.has(LastUse::demoted(order_))) {
    return unchained(tenant);
  }
  if (!list.ranked) {
    list.tenant = tenant;
    rank(list);
  }
  // Chains are known by hashes, which two tenants could make collide.
  return list.tenant == tenant ? kEnds | slot_of(chain) : unchained(tenant);
}

void LeafLru::make_oldest(EntryId id) {
  unlink(id);
  const EntryId ends = enlist(id);
  link(id, ends, node(ends).newer);
}

void LeafLru::link(EntryId id, EntryId older, EntryId newer) {
  LruNode& self = node(id);
  self.older = older;
  self.newer = newer;
  self.parked = 0;
  node(older).newer = node(newer).older = id;
}

void LeafLru::unlink(EntryId id) {
  const EntryId older = node(id).older;
  const EntryId newer = node(id).newer;
  debug_check(node(older).newer == id && node(newer).older == id);
  node(older).newer = newer;
  node(newer).older = older;
}

void LeafLru::add_tenant() {
  const auto tenant = static_cast<TenantId>(by_tenant_.size());
  by_tenant_.emplace_back().ends = {empty_list(unchained(tenant)),
                                    empty_list(last_resorts(tenant))};
}

void LeafLru::add_list() {
  const EntryId ends = kEnds | static_cast<EntryId>(lists_.size());
  lists_.append().ends = empty_list(ends);
}

void LeafLru::set_priority(const Priority& priority) {
  const uint32_t slot = slot_of(priority.chain);
  while (lists_.size() <= slot) add_list();
  List& list = lists_[slot];
  const EntryId ends = kEnds | slot;
  if (list.priority.chain != priority.chain && list.ends.newer != ends) {
    LruNode& forgotten = node(unchained(list.tenant));
    node(forgotten.older).newer = list.ends.newer;
    node(list.ends.newer).older = forgotten.older;
    node(list.ends.older).newer = unchained(list.tenant);
    forgotten.older = list.ends.older;
    list.ends.older = list.ends.newer = ends;
  }
  unrank(list);
  list.priority = priority;
  if (list.ends.newer != ends) this->rank(list);
}

bool LeafLru::lists_any_of(ChainId chain) const {
  return lists_[slot_of(chain)].ends.newer != (kEnds | slot_of(chain));
}

void LeafLru::rank(List& list) {
  TenantLists& own = by_tenant_[list.tenant];
  list.place = own.ranking.insert(list.priority);
  list.ranked = true;
  own.chosen = kNoChain;
}

void LeafLru::unrank(List& list) {
  if (!std::exchange(list.ranked, false)) return;
  by_tenant_[list.tenant].ranking.erase(list.place);
  by_tenant_[list.tenant].chosen = kNoChain;
}

}  // namespace ctxmem
