#pragma once

#include "cache/catalog.h"

namespace ctxmem {

// Records one request's uses of blocks under a ReadLock. It stamps each entry, and notes the few
// that must move in the eviction orders: those that are not followed by their child. For a prompt
// that is only the last block, so the work under the PolicyLock does not grow with its length.
class UseBatch {
 public:
  explicit UseBatch(Catalog& catalog) : catalog_(catalog) {}

  // The block must be available.
  void add(EntryId id, Entry& next, uint64_t now_ms) READS_INDEX {
    if (last_ != kNoEntry) {
      Entry& last = *last_entry_;
      const bool covered = next.parent() == last_ && (next.resident() || !last.resident()) &&
                           (next.has_location() || !last.has_location());
      if (covered) {
        last.used.record(now_ms_,
                         (last.resident() ? LastUse::with_child(Order::kDram) : 0) |
                             (last.has_location() ? LastUse::with_child(Order::kCold) : 0));
      } else {
        finish();
      }
    }
    last_ = id;
    last_entry_ = &next;
    now_ms_ = now_ms;
  }

  // Must be called before the ReadLock yields or ends.
  void finish() READS_INDEX {
    if (last_ == kNoEntry) return;
    last_entry_->used.record(now_ms_, 0);
    to_move_.push_back(last_);
    last_ = kNoEntry;
  }

  void apply(PolicyLock& lock) USES_POLICY {
    debug_check(last_ == kNoEntry);
    // If an id has become another block's meanwhile, that block is new, so moving it does no harm.
    for (std::span<const EntryId> rest = to_move_; !rest.empty();) {
      const size_t count = std::min(rest.size(), StoreLock::kStep);
      catalog_.make_newest(rest.first(count));
      rest = rest.subspan(count);
      if (!rest.empty()) lock.yield();
    }
  }

 private:
  Catalog& catalog_;
  EntryId last_ = kNoEntry;
  Entry* last_entry_ = nullptr;
  uint64_t now_ms_ = 0;
  std::vector<EntryId> to_move_;
};

}  // namespace ctxmem
