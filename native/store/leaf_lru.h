#pragma once

#include "store/index.h"

namespace ctxmem {

// Least recently used, among the entries that may go; amortised constant time.
//
// An entry that reaches the old end but may not go (it has children, say) is parked: it leaves
// the list and stays a member. It was older than all that is listed, so when the obstacle ends it
// returns at the old end. A chain therefore lives as long as its most recently used block, with no
// walk over ancestors, and unravels from its tail.
class LeafLru {
 public:
  LeafLru(Index& index, LruNode Entry::* node) : index_(index), node_(node) {}

  // Makes the entry the newest, and a member if it was none.
  void touch(EntryId id) {
    LruNode& self = node(id);
    if (id == newest_) return;
    if (!self.member) {
      self.member = 1;
      if (index_[id].parent != kNoEntry) ++node(index_[id].parent).children;
    } else {
      unlink(id);
    }
    link(id, newest_, kNoEntry);
  }

  void erase(EntryId id) {
    if (!node(id).member) return;
    unlink(id);
    node(id).member = node(id).parked = 0;
    const EntryId parent = index_[id].parent;
    if (parent != kNoEntry && --node(parent).children == 0) reconsider(parent);
  }

  // To be called when something that kept the entry from going has ended.
  void reconsider(EntryId id) {
    if (node(id).parked) link(id, kNoEntry, oldest_);
  }

  // The oldest member that `may_go`, or kNoEntry. It stays a member.
  template <typename Predicate>
  EntryId victim(Predicate may_go) {
    while (oldest_ != kNoEntry && !may_go(index_[oldest_])) {
      const EntryId id = oldest_;
      unlink(id);
      node(id).parked = 1;
    }
    return oldest_;
  }

 private:
  LruNode& node(EntryId id) { return index_[id].*node_; }

  void link(EntryId id, EntryId older, EntryId newer) {
    LruNode& self = node(id);
    self.older = older;
    self.newer = newer;
    self.parked = 0;
    (older != kNoEntry ? node(older).newer : oldest_) = id;
    (newer != kNoEntry ? node(newer).older : newest_) = id;
  }

  void unlink(EntryId id) {
    const LruNode& self = node(id);
    if (self.parked) return;
    (self.older != kNoEntry ? node(self.older).newer : oldest_) = self.newer;
    (self.newer != kNoEntry ? node(self.newer).older : newest_) = self.older;
  }

  Index& index_;
  LruNode Entry::* node_;
  EntryId oldest_ = kNoEntry;
  EntryId newest_ = kNoEntry;
};

}  // namespace ctxmem
