#pragma once

#include <deque>

#include "cache/catalog.h"

namespace ctxmem {

// The cold blocks that are to be loaded, by tier: those that a get waits for, and behind them those
// that are prefetched. Not thread-safe.
//
// Blocks being loaded may take a quarter of the arena, and prefetches half of that. A prefetch
// takes its space only when its turn comes, and what it has loaded is evictable like any other
// block.
class Faults {
 public:
  struct Taken {
    std::vector<EntryId> ids;
    bool demanded = true;
  };

  explicit Faults(Catalog& catalog) : catalog_(catalog) {}

  // Starts loading a block that is not resident. False if there is no room now.
  bool demand(EntryId id);

  // Beyond this many bytes, a prefetch would evict its own start.
  size_t prefetch_budget() const { return catalog_.arena.capacity() / 8 * 7; }
  // Charges the block to the budget. True if it is cold and will be loaded.
  bool prefetch(EntryId id, size_t& budget) {
    const Entry& entry = catalog_.index[id];
    const bool affordable = Arena::footprint(entry.size) <= budget;
    budget = affordable ? budget - Arena::footprint(entry.size) : 0;
    return affordable && !entry.resident && queue_prefetch(id);
  }

  // May be empty even if waiting().
  Taken take(Tier tier, size_t max_bytes, size_t max_blocks);
  // Each taken block ends in one of these two.
  void finish(EntryId id, bool filled);
  void retry(EntryId id) { queues_of(id).demanded.push_front({id, 0}); }

  bool waiting(Tier tier) const;
  bool busy() const { return bytes_ > 0; }
  uint64_t bytes() const { return bytes_; }
  uint64_t queued_prefetches() const {
    uint64_t count = 0;
    for (const Queues& queues : queues_) count += queues.prefetches.size();
    return count;
  }
  uint64_t prefetched() const { return prefetched_; }

 private:
  struct Item {
    EntryId id;
    TenantId tenant;  // that a prefetch counts against, even if the entry has become another's
  };
  struct Queues {
    std::deque<Item> demanded;    // loading
    std::deque<Item> prefetches;  // not pinned, so each is checked again when its turn comes
  };

  Queues& queues_of(EntryId id);
  bool queue_prefetch(EntryId id);
  bool begin(EntryId id, size_t cap);

  Catalog& catalog_;
  std::array<Queues, kTiers> queues_;
  uint64_t bytes_ = 0;
  uint64_t prefetched_ = 0;
};

}  // namespace ctxmem
