#pragma once

#include <set>

#include "index/index.h"

namespace ctxmem {

// One tier's eviction order; amortised constant time.
//
// Each chain has a list of its entries, least recently used first. A tenant's entries of no known
// chain share one list, which goes before its others; under the `lru` policy it is the only one.
//
// An entry that reaches the old end but may not go (it has children, say) is parked: it leaves
// the list and stays a member. It was older than all that is listed, so when the obstacle ends it
// returns at the old end. A chain therefore lives as long as its most valued block, with no walk
// over ancestors, and unravels from its tail.
class LeafLru {
 public:
  using Ranking = std::set<Rank>;
  enum class Verdict : uint8_t { kStays, kGoes, kLastResort };

  LeafLru(Index& index, LruNode Entry::* node) : index_(index), node_(node) { add_list(); }

  // Makes the entry its chain's newest, and a member if it was none.
  void touch(EntryId id) {
    LruNode& self = node(id);
    if (self.member) {
      unlink(self);
    } else {
      self.member = 1;
      if (index_[id].parent != kNoEntry) ++node(index_[id].parent).children;
    }
    self.demoted = 0;
    const EntryId ends = enlist(id);
    link(id, node(ends).older, ends);
  }

  void erase(EntryId id) {
    LruNode& self = node(id);
    if (!self.member) return;
    unlink(self);
    self.member = self.parked = self.demoted = 0;
    const EntryId parent = index_[id].parent;
    if (parent != kNoEntry && --node(parent).children == 0) reconsider(parent);
  }

  // To be called when something that kept the entry from going has ended.
  void reconsider(EntryId id) {
    if (node(id).parked) make_oldest(id);
  }

  // Puts a member first in line, until it is touched.
  void demote(EntryId id) {
    if (!node(id).member) return;
    node(id).demoted = 1;
    make_oldest(id);
  }

  // Another chain's rank in the same slot means that the old one is forgotten.
  void set_rank(const Rank& rank);

  // The tenant's member to go next, or kNoEntry. It stays a member. `least` picks from a Ranking,
  // or gives kNoChain to spare them all.
  template <typename Judge, typename Least>
  EntryId victim(TenantId tenant, Judge judge, Least least) {
    if (tenant >= sides_.size()) return kNoEntry;
    if (const EntryId id = first_to_go(unchained(tenant), tenant, judge)) return id;
    for (Side& side = sides_[tenant]; !side.ranking.empty();) {
      if (side.chosen == kNoChain) side.chosen = slot_of(least(side.ranking));
      if (side.ranking.empty()) break;
      if (side.chosen == kNoChain) return kNoEntry;
      if (const EntryId id = first_to_go(kEnds | side.chosen, tenant, judge)) return id;
      unrank(lists_[std::exchange(side.chosen, kNoChain)]);
    }
    return first_to_go(last_resorts(tenant), tenant, judge);
  }

 private:
  // Lists are rings. A link with this bit leads to the ends of the list that it numbers.
  static constexpr EntryId kEnds = EntryId{1} << 31;

  // One chain's.
  struct List {
    LruNode ends;
    Rank rank;
    TenantId tenant = 0;
    bool ranked = false;  // true of every list that is not empty
  };

  // One tenant's. Its two lists are numbered behind the chains'.
  struct Side {
    std::array<LruNode, 2> ends;
    Ranking ranking;
    uint32_t chosen = kNoChain;  // the least chain's slot, until the ranking changes
  };

  static EntryId unchained(TenantId tenant) { return kEnds | (kChainSlots + 2 * tenant); }
  // Parked, yet free to go if nothing else is.
  static EntryId last_resorts(TenantId tenant) { return unchained(tenant) + 1; }

  template <typename Judge>
  EntryId first_to_go(EntryId list, TenantId tenant, Judge judge) {
    const EntryId resorts = last_resorts(tenant);
    for (EntryId id = kNoEntry; ((id = node(list).newer) & kEnds) == 0;) {
      const Verdict verdict = judge(index_[id]);
      if (verdict == Verdict::kGoes) return id;
      if (verdict == Verdict::kLastResort && list == resorts) return id;
      unlink(node(id));
      if (verdict == Verdict::kLastResort) {
        link(id, node(resorts).older, resorts);
      } else {
        link(id, id, id);
      }
      node(id).parked = 1;
    }
    return kNoEntry;
  }

  LruNode& node(EntryId id) {
    if ((id & kEnds) == 0) return index_[id].*node_;
    const uint32_t list = id & ~kEnds;
    if (list < kChainSlots) return lists_[list].ends;
    return sides_[(list - kChainSlots) / 2].ends[list % 2];
  }

  // The ends of the list that the entry is about to join.
  EntryId enlist(EntryId id) {
    const ChainId chain = index_[id].chain;
    const TenantId tenant = index_[id].tenant;
    while (sides_.size() <= tenant) add_side();
    List& list = lists_[slot_of(chain)];
    if (chain == kNoChain || list.rank.chain != chain || node(id).demoted) return unchained(tenant);
    if (!list.ranked) {
      list.tenant = tenant;
      rank(list);
    }
    // Chains are known by hashes, which two tenants could make collide.
    return list.tenant == tenant ? kEnds | slot_of(chain) : unchained(tenant);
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
  void add_side();
  void rank(List& list);
  void unrank(List& list);

  Index& index_;
  LruNode Entry::* node_;
  std::vector<List> lists_;
  std::vector<Side> sides_;
};

}  // namespace ctxmem
