#pragma once

#include <deque>

#include "index/index.h"
#include "policy/ranking.h"

namespace ctxmem {

// One tier's eviction order. Its operations take amortised constant time.
//
// Each chain has a list of its entries, least recently used first. A tenant's entries of no known
// chain share one list, which goes before its others; under the `lru` policy it is the only one.
//
// An entry that reaches the old end but may not go (it has children, say) is parked: it leaves
// the list and stays a member. It was older than all that is listed, so when the obstacle ends it
// returns at the old end. A chain therefore lives as long as its most valued block, with no walk
// over ancestors, and is evicted from its tail.
//
// A parent cannot go before its child, so a use of both needs to move only the child. The parent
// is marked LastUse::with_child, and takes the child's place in the list when the child leaves.
class LeafLru {
 public:
  enum class Verdict : uint8_t { kStays, kGoes, kLastResort };

  LeafLru(Index& index, Order order);

  // The Catalog says which entries are members: it calls insert() just after one has become a
  // member, which makes it its chain's newest, and erase() just before it stops being one.
  void insert(EntryId id) WRITES_INDEX;
  void erase(EntryId id) WRITES_INDEX;
  // Makes a member its chain's newest.
  void make_newest(EntryId id) USES_POLICY;
  // The same for each of these that is a member and stored. Their uses are recorded already.
  void make_newest(std::span<const EntryId> ids) USES_POLICY;
  // To be called when something that kept the entry from going has ended.
  void reconsider(EntryId id) USES_POLICY;
  // Puts a member first in line, until it is used again.
  void demote(EntryId id) WRITES_INDEX;

  // Another chain's rank in the same slot means that the old chain is forgotten.
  void set_priority(const Priority& priority) USES_POLICY;
  bool lists_any_of(ChainId chain) const USES_POLICY;

  // The tenant's member to go next, or kNoEntry. It stays a member. `least` picks from a Ranking,
  // or gives kNoChain to spare them all. Each entry or list that it passes over costs one of
  // `steps`, and with none left it gives kNoEntry.
  template <typename Judge, typename Least>
  EntryId victim(TenantId tenant, Judge judge, Least least, size_t& steps) WRITES_INDEX {
    if (tenant >= by_tenant_.size()) return kNoEntry;
    if (const EntryId id = first_to_go(unchained(tenant), tenant, judge, steps)) return id;
    for (TenantLists& own = by_tenant_[tenant]; steps > 0 && !own.ranking.empty();) {
      if (own.chosen == kNoChain) own.chosen = slot_of(least(own.ranking));
      if (own.ranking.empty()) break;
      if (own.chosen == kNoChain) return kNoEntry;
      if (const EntryId id = first_to_go(kEnds | own.chosen, tenant, judge, steps)) return id;
      if (steps == 0) break;
      steps -= std::min(steps, kStepsPerList);
      unrank(lists_[std::exchange(own.chosen, kNoChain)]);
    }
    return first_to_go(last_resorts(tenant), tenant, judge, steps);
  }

 private:
  // Lists are rings. A link with this bit leads to the ends of the list that it numbers.
  static constexpr EntryId kEnds = EntryId{1} << 30;

  // Choosing the next list takes about as long as parking this many entries.
  static constexpr size_t kStepsPerList = 64;

  // One chain's entries.
  struct List {
    LruNode ends;
    TenantId tenant = 0;
    bool ranked = false;  // true of every list that is not empty
    Priority priority;
    Ranking::Place place;
  };

  // One tenant's part of the order. Its two lists are numbered behind those of the chains.
  struct TenantLists {
    std::array<LruNode, 2> ends;
    Ranking ranking;
    uint32_t chosen = kNoChain;  // the least chain's slot, until the ranking changes
  };

  static EntryId unchained(TenantId tenant) { return kEnds | (kChainSlots + 2 * tenant); }
  // Entries that are parked, yet free to go if nothing else is.
  static EntryId last_resorts(TenantId tenant) { return unchained(tenant) + 1; }

  template <typename Judge>
  EntryId first_to_go(EntryId list, TenantId tenant, Judge judge, size_t& steps) WRITES_INDEX {
    for (EntryId id = kNoEntry; steps > 0 && ((id = node(list).newer) & kEnds) == 0; --steps) {
      const Verdict verdict = judge(id);
      if (verdict == Verdict::kGoes) return id;
      if (verdict == Verdict::kLastResort && list == last_resorts(tenant)) return id;
      park(id, verdict == Verdict::kLastResort ? last_resorts(tenant) : kNoEntry);
    }
    return kNoEntry;
  }

  [[gnu::always_inline]] LruNode& node(Entry& entry) USES_POLICY {
    return order_ == Order::kDram ? index_.dram_node(entry) : entry.cold;
  }
  LruNode& node(EntryId id) USES_POLICY {
    if ((id & kEnds) == 0) return node(index_[id]);
    const uint32_t list = id & ~kEnds;
    if (list < kChainSlots) return lists_[list].ends;
    return by_tenant_[(list - kChainSlots) / 2].ends[list % 2];
  }

  static LruNode empty_list(EntryId ends) { return {.older = ends, .newer = ends}; }
  bool is_member(const Entry& entry) const READS_INDEX {
    return order_ == Order::kDram ? index_.details(entry).in_dram_order : entry.has_location();
  }
  void park(EntryId id, EntryId list) USES_POLICY;
  void pass_place_to_parent(EntryId id) WRITES_INDEX;
  EntryId enlist(EntryId id) USES_POLICY;
  void link_as_newest(EntryId id) USES_POLICY;
  void make_oldest(EntryId id) USES_POLICY;
  void link(EntryId id, EntryId older, EntryId newer) USES_POLICY;
  void unlink(EntryId id) USES_POLICY;
  void add_list();
  void add_tenant();
  void rank(List& list);
  void unrank(List& list);

  Index& index_;
  Order order_;
  StableArray<List> lists_{kChainSlots};
  std::deque<TenantLists> by_tenant_;
};

}  // namespace ctxmem
