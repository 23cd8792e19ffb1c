#pragma once

#include <deque>
#include <set>

#include "cache/catalog.h"

namespace ctxmem {

// The queue of blocks that have no cold copy yet, and how far they have got. Each is pinned, and
// has a ticket in order of arrival.
//
// Dirty blocks may take half of the arena. Beyond that, puts wait while the tiers make progress;
// once those stall, the oldest blocks leave the queue unwritten and count as losses.
class WriteBehind {
 public:
  struct Item {
    uint64_t ticket;
    EntryId id;
  };

  // A batch is worth writing from this size on.
  static constexpr size_t kWorthwhile = 2 * kMiB;

  explicit WriteBehind(Catalog& catalog) : catalog_(catalog) {}

  void enable() WRITES_INDEX { enabled_ = true; }
  bool enabled() const READS_INDEX { return enabled_; }
  void set_writable(bool writable) USES_POLICY;

  // Whether one more block may be reserved. It drops blocks if the tiers have stalled. The block's
  // size does not count, or small blocks would take all the room as it comes, and starve a large
  // one.
  bool admits(uint64_t reserved) WRITES_INDEX;
  // True if a writer should wake.
  bool push(EntryId id) WRITES_INDEX;

  std::vector<Item> take(size_t max_bytes, size_t max_blocks) WRITES_INDEX;
  // Each take ends in one of these two. Blocks that have no cold copy by then are losses.
  void finish(std::span<const Item> taken) WRITES_INDEX;
  void put_back(std::span<const Item> taken) WRITES_INDEX;
  // Unpins the queued blocks that have been dropped. It yields the lock as it goes.
  void remove_dropped(WriteLock& lock) WRITES_INDEX;
  void count_loss(uint64_t blocks) USES_POLICY { losses_ += blocks; }

  void want_synced(uint64_t ticket) USES_POLICY;
  // The ticket that a sync would now cover, or 0 if no flush can use one.
  uint64_t due_for_sync() const USES_POLICY;
  void synced(uint64_t ticket) USES_POLICY;
  FlushState flush_state(uint64_t ticket) const USES_POLICY;

  bool empty() const USES_POLICY { return queue_.empty(); }
  bool full() const READS_INDEX { return bytes_ >= cap(); }
  bool awaited() const USES_POLICY {
    return blocking_ || (!empty() && queue_.front().ticket <= *wanted_.rbegin());
  }
  bool flush_waits() const USES_POLICY { return wanted_.size() > 1; }
  bool worthwhile() const USES_POLICY {
    return queued_bytes_ >= std::min<uint64_t>(kWorthwhile, cap() / 4);
  }
  // Whether there is work, and the tiers are getting on with it.
  bool moving() const USES_POLICY;
  Steady::time_point stalls_at() const USES_POLICY;

  uint64_t last_ticket() const USES_POLICY { return last_ticket_; }
  uint64_t losses() const USES_POLICY { return losses_; }
  uint64_t bytes() const USES_POLICY { return bytes_; }

 private:
  uint64_t cap() const { return catalog_.arena.capacity() / 2; }
  uint64_t settled() const;
  void release(EntryId id) WRITES_INDEX;
  void pop_front();

  Catalog& catalog_;
  bool enabled_ = false;
  bool writable_ = true;
  bool blocking_ = false;     // a put has had to wait since the last take
  std::deque<Item> queue_;    // an item that was removed stays as kNoEntry, but is never the first
  std::set<uint64_t> taken_;  // the first ticket of each batch that is being written
  std::set<uint64_t> wanted_{0};  // the synced ticket, and above it those that flushes wait for
  uint64_t last_ticket_ = 0;
  uint64_t bytes_ = 0;  // queued or taken
  uint64_t queued_bytes_ = 0;
  uint64_t losses_ = 0;
  Steady::time_point progress_;
};

}  // namespace ctxmem
