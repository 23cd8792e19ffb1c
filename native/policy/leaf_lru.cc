#include "policy/leaf_lru.h"

namespace ctxmem {

void LeafLru::add_side() {
  const auto tenant = static_cast<TenantId>(sides_.size());
  sides_.emplace_back();
  for (const EntryId ends : {unchained(tenant), last_resorts(tenant)}) {
    node(ends).older = node(ends).newer = ends;
  }
}

void LeafLru::add_list() {
  const EntryId ends = kEnds | static_cast<EntryId>(lists_.size());
  lists_.push_back({.ends = {.older = ends, .newer = ends}, .rank = {}});
}

void LeafLru::set_rank(const Rank& rank) {
  const uint32_t slot = slot_of(rank.chain);
  while (lists_.size() <= slot) add_list();
  List& list = lists_[slot];
  const EntryId ends = kEnds | slot;
  if (list.rank.chain != rank.chain && list.ends.newer != ends) {
    LruNode& forgotten = node(unchained(list.tenant));
    node(forgotten.older).newer = list.ends.newer;
    node(list.ends.newer).older = forgotten.older;
    node(list.ends.older).newer = unchained(list.tenant);
    forgotten.older = list.ends.older;
    list.ends.older = list.ends.newer = ends;
  }
  unrank(list);
  list.rank = rank;
  if (list.ends.newer != ends) this->rank(list);
}

void LeafLru::rank(List& list) {
  sides_[list.tenant].ranking.insert(list.rank);
  sides_[list.tenant].chosen = kNoChain;
  list.ranked = true;
}

void LeafLru::unrank(List& list) {
  if (!std::exchange(list.ranked, false)) return;
  sides_[list.tenant].ranking.erase(list.rank);
  sides_[list.tenant].chosen = kNoChain;
}

}  // namespace ctxmem
