#pragma once

#include <deque>
#include <set>

#include "cache/catalog.h"

namespace ctxmem {

// The queue of blocks that have no cold copy yet, and how far they have got. Each is pinned, and
// has a ticket in order of arrival. Not thread-safe.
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

  void enable() { enabled_ = true; }
  bool enabled() const { return enabled_; }
  void set_writable(bool writable);

  // Whether one more block may be reserved. It drops blocks if the tiers have stalled. The block's
  // size does not count, or small blocks would take all the room as it comes, and starve a large
  // one.
  bool admits(uint64_t reserved);
  // True if a writer should wake.
  bool push(EntryId id);

  std::vector<Item> take(size_t max_bytes, size_t max_blocks);
  // Each take ends in one of these two. Blocks that have no cold copy by then are losses.
  void finish(std::span<const Item> taken);
  void put_back(std::span<const Item> taken);
  void remove_dropped();
  void count_loss(uint64_t blocks) { losses_ += blocks; }

  void want_synced(uint64_t ticket);
  // The ticket that a sync would now cover, or 0 if no flush can use one.
  uint64_t due_for_sync() const;
  void synced(uint64_t ticket);
  FlushState flush_state(uint64_t ticket) const;

  bool empty() const { return queue_.empty(); }
  bool full() const { return bytes_ >= cap(); }
  bool awaited() const {
    return blocking_ || (!empty() && queue_.front().ticket <= *wanted_.rbegin());
  }
  bool worthwhile() const { return queued_bytes_ >= std::min<uint64_t>(kWorthwhile, cap() / 4); }
  // Whether there is work, and the tiers are getting on with it.
  bool moving() const;
  Steady::time_point stalls_at() const;

  uint64_t last_ticket() const { return last_ticket_; }
  uint64_t losses() const { return losses_; }
  uint64_t bytes() const { return bytes_; }

 private:
  uint64_t cap() const { return catalog_.arena.capacity() / 2; }
  uint64_t settled() const;
  void release(EntryId id);

  Catalog& catalog_;
  bool enabled_ = false;
  bool writable_ = true;
  bool blocking_ = false;  // a put has had to wait since the last take
  std::deque<Item> queue_;
  std::set<uint64_t> taken_;      // the first ticket of each batch that is being written
  std::set<uint64_t> wanted_{0};  // the synced ticket, and above it those that flushes wait for
  uint64_t last_ticket_ = 0;
  uint64_t bytes_ = 0;  // queued or taken
  uint64_t queued_bytes_ = 0;
  uint64_t losses_ = 0;
  Steady::time_point progress_;
};

}  // namespace ctxmem
