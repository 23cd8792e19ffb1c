#pragma once

#include <set>

#include "store/index.h"

namespace ctxmem {

// One tier's eviction order; amortised constant time.
//
// Each chain has a list of its entries, least recently used first. Entries of no known chain share
// one list, which goes before all others; under the `lru` policy it is the only one.
//
// An entry that reaches the old end but may not go (it has children, say) is parked: it leaves
// the list and stays a member. It was older than all that is listed, so when the obstacle ends it
// returns at the old end. A chain therefore lives as long as its most valued block, with no walk
// over ancestors, and unravels from its tail.
class LeafLru {
 public:
  using Ranking = std::set<Rank>;
  enum class Verdict : uint8_t { kStays, kGoes, kLastResort };

  LeafLru(Index& index, LruNode Entry::* node);

  // Makes the entry its chain's newest, and a member if it was none.
  void touch(EntryId id) {
    LruNode& self = node(id);
    if (self.member) {
      unlink(self);
    } else {
      self.member = 1;
      if (index_[id].parent != kNoEntry) ++node(index_[id].parent).children;
    }
    self.spurned = 0;
    const EntryId ends = enlist(id);
    link(id, node(ends).older, ends);
  }

  void erase(EntryId id) {
    LruNode& self = node(id);
    if (!self.member) return;
    unlink(self);
    self.member = self.parked = self.spurned = 0;
    const EntryId parent = index_[id].parent;
    if (parent != kNoEntry && --node(parent).children == 0) reconsider(parent);
  }

  // To be called when something that kept the entry from going has ended.
  void reconsider(EntryId id) {
    if (node(id).parked) make_oldest(id);
  }

  // Puts a member first in line, until it is touched.
  void spurn(EntryId id) {
    if (!node(id).member) return;
    node(id).spurned = 1;
    make_oldest(id);
  }

  // Another chain's rank in the same slot means that the old one is forgotten.
  void set_rank(const Rank& rank);

  // The member to go next, or kNoEntry. It stays a member. `least` picks from a Ranking, or
  // gives kNoChain to spare them all.
  template <typename Judge, typename Least>
  EntryId victim(Judge judge, Least least) {
    if (const EntryId id = first_to_go(kUnchained, judge)) return id;
    while (!ranking_.empty()) {
      if (chosen_ == kUnchained) chosen_ = slot_of(least(ranking_));
      if (chosen_ == kUnchained) return kNoEntry;
      if (const EntryId id = first_to_go(chosen_, judge)) return id;
      unrank(lists_[std::exchange(chosen_, kUnchained)]);
    }
    return first_to_go(kLastResorts, judge);
  }

 private:
  // Lists are rings. A link with this bit leads to the ends of the list that it numbers.
  static constexpr EntryId kEnds = EntryId{1} << 31;
  static constexpr uint32_t kUnchained = 0;
  static constexpr uint32_t kLastResorts = 1;  // parked, yet free to go if nothing else is

  struct List {
    LruNode ends;
    Rank rank;
    bool ranked = false;  // true of every chain's list that is not empty
  };

  template <typename Judge>
  EntryId first_to_go(uint32_t list, Judge judge) {
    const EntryId last_resorts = kEnds | kLastResorts;
    for (EntryId id = kNoEntry; ((id = lists_[list].ends.newer) & kEnds) == 0;) {
      const Verdict verdict = judge(index_[id]);
      if (verdict == Verdict::kGoes) return id;
      if (verdict == Verdict::kLastResort && list == kLastResorts) return id;
      unlink(node(id));
      if (verdict == Verdict::kLastResort) {
        link(id, node(last_resorts).older, last_resorts);
      } else {
        link(id, id, id);
      }
      node(id).parked = 1;
    }
    return kNoEntry;
  }

  LruNode& node(EntryId id) {
    return (id & kEnds) != 0 ? lists_[id & ~kEnds].ends : index_[id].*node_;
  }

  // The ends of the list that the entry is about to join.
  EntryId enlist(EntryId id) {
    const ChainId chain = index_[id].chain;
    List& list = lists_[slot_of(chain)];
    if (chain == kNoChain || list.rank.chain != chain || node(id).spurned)
      return kEnds | kUnchained;
    if (!list.ranked) rank(list);
    return kEnds | slot_of(chain);
  }

  void make_oldest(EntryId id) {
    unlink(node(id));
    const EntryId ends = enlist(id);
    link(id, ends, node(ends).newer);
  }

  void link(EntryId id, EntryId older, EntryId newer) {
    LruNode& self = node(id);
    self.older = older;
    self.newer = newer;
    self.parked = 0;
    node(older).newer = node(newer).older = id;
  }

  void unlink(const LruNode& self) {
    node(self.older).newer = self.newer;
    node(self.newer).older = self.older;
  }

  void add_list();
  void rank(List& list);
  void unrank(List& list);

  Index& index_;
  LruNode Entry::* node_;
  std::vector<List> lists_;
  Ranking ranking_;
  uint32_t chosen_ = kUnchained;  // the least chain's list, until the ranking changes
};

}  // namespace ctxmem
