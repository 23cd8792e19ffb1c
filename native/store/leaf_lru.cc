#include "store/leaf_lru.h"

namespace ctxmem {

LeafLru::LeafLru(Index& index, LruNode Entry::* node) : index_(index), node_(node) {
  while (lists_.size() < kFirstChainSlot) add_list();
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
    LruNode& unchained = lists_[kUnchained].ends;
    node(unchained.older).newer = list.ends.newer;
    node(list.ends.newer).older = unchained.older;
    node(list.ends.older).newer = kEnds | kUnchained;
    unchained.older = list.ends.older;
    list.ends.older = list.ends.newer = ends;
  }
  unrank(list);
  list.rank = rank;
  if (list.ends.newer != ends) this->rank(list);
}

void LeafLru::rank(List& list) {
  ranking_.insert(list.rank);
  list.ranked = true;
  chosen_ = kUnchained;
}

void LeafLru::unrank(List& list) {
  if (!std::exchange(list.ranked, false)) return;
  ranking_.erase(list.rank);
  chosen_ = kUnchained;
}

}  // namespace ctxmem
