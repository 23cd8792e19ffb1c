#pragma once

#include <deque>

#include "cache/catalog.h"

namespace ctxmem {

// How much of a chain is worth prefetching: past this, the prefetch would evict its own start.
class PrefetchBudget {
 public:
  explicit PrefetchBudget(size_t capacity) : left_(capacity / 8 * 7) {}

  // Charges the chain's next block. True if it is cold and within the budget.
  bool wants(const Index& index, const Entry& entry) READS_INDEX {
    if (left_ == 0) return false;
    const size_t footprint = Arena::footprint(index.size_of(entry));
    const bool affordable = footprint <= left_;
    left_ = affordable ? left_ - footprint : 0;
    return affordable && !entry.resident();
  }

 private:
  size_t left_;
};

// The cold blocks that are to be loaded, by tier: those that a get waits for, and behind them those
// that are prefetched.
//
// Blocks being loaded may take a quarter of the arena, and prefetches half of that. A prefetch
// takes its space only when its turn comes, and what it has loaded is evictable like any other
// block.
class LoadQueue {
 public:
  struct Taken {
    std::vector<EntryId> ids;
    bool demanded = true;
    bool interrupted = false;  // another take() may find more, once the lock has been yielded
  };

  explicit LoadQueue(Catalog& catalog) : catalog_(catalog) {}

  // Starts loading a pinned block, unless it is resident or has lost its cold copy. False if there
  // is no room now. It may yield the lock.
  bool demand(WriteLock& lock, EntryId id) WRITES_INDEX;
  // Queues a block that is not resident. False if its tenant has queued too many.
  bool prefetch(EntryId id) USES_POLICY;

  // May be empty even if waiting().
  Taken take(Tier tier, size_t max_bytes, size_t max_blocks) WRITES_INDEX;
  // Each taken block ends in one of these two.
  void finish(EntryId id, bool filled) WRITES_INDEX;
  void retry(EntryId id) USES_POLICY { queues_of(id).demanded.push_front({id, 0}); }

  bool waiting(Tier tier) const USES_POLICY;
  bool busy() const USES_POLICY { return bytes_ > 0; }
  uint64_t bytes() const USES_POLICY { return bytes_; }
  uint64_t queued_prefetches() const USES_POLICY {
    uint64_t count = 0;
    for (const Queues& queues : queues_) count += queues.prefetches.size();
    return count;
  }
  uint64_t prefetched() const USES_POLICY { return prefetched_; }

 private:
  struct Item {
    EntryId id;
    TenantId tenant;  // that a prefetch counts against, even if the entry has become another's
  };
  struct Queues {
    std::deque<Item> demanded;    // loading
    std::deque<Item> prefetches;  // not pinned, so each is checked again when its turn comes
  };

  Queues& queues_of(EntryId id) USES_POLICY;
  bool has_room(EntryId id, size_t cap) const USES_POLICY;
  bool begin(EntryId id) WRITES_INDEX;

  Catalog& catalog_;
  std::array<Queues, kTiers> queues_;
  uint64_t bytes_ = 0;
  uint64_t prefetched_ = 0;
};

}  // namespace ctxmem
