#pragma once

#include "cache/catalog.h"

namespace ctxmem {

// An entry that a reader saw without pinning it. Once the ReadLock has gone, the id may be another
// block's, so it is checked before use.
struct EntryRef {
  EntryRef(const Index& index, EntryId id) READS_INDEX : id(id),
                                                         space(index[id].space),
                                                         tenant(index.tenant_of(id)),
                                                         key(index[id].key) {}

  bool is_same_key(const Index& index) const READS_INDEX {
    return index[id].space == space && index[id].key == key && index.tenant_of(id) == tenant;
  }
  bool is_still_stored(const Index& index) const READS_INDEX {
    return index[id].stored() && is_same_key(index);
  }

  EntryId id;
  SpaceId space;
  TenantId tenant;  // since the number of a namespace is used again too
  Key key;
};

// Records one request's uses of blocks under a ReadLock. It stamps each entry, and notes the few
// that must move in the eviction orders: those that are not followed by their child. For a prompt
// that is only the last block, so the work under the PolicyLock does not grow with its length.
class UseBatch {
 public:
  explicit UseBatch(Catalog& catalog) : catalog_(catalog) {}

  // The block must be available.
  void add(EntryId id, uint64_t now_ms) READS_INDEX {
    const Entry& next = catalog_.index[id];
    if (last_ != kNoEntry) {
      Entry& last = catalog_.index[last_];
      const bool covered = next.parent == last_ && (next.resident || !last.resident) &&
                           (next.cold.member || !last.cold.member);
      if (covered) {
        last.used.record(now_ms_, (last.resident ? LastUse::with_child(Order::kDram) : 0) |
                                      (last.cold.member ? LastUse::with_child(Order::kCold) : 0));
      } else {
        finish();
      }
    }
    last_ = id;
    now_ms_ = now_ms;
  }

  // Must be called before the ReadLock yields or ends.
  void finish() READS_INDEX {
    if (last_ == kNoEntry) return;
    catalog_.index[last_].used.record(now_ms_, 0);
    to_move_.emplace_back(catalog_.index, std::exchange(last_, kNoEntry));
  }

  void apply(PolicyLock& lock) USES_POLICY {
    debug_check(last_ == kNoEntry);
    for (const EntryRef& one : to_move_) {
      if (one.is_still_stored(catalog_.index)) catalog_.make_newest(one.id);
      lock.step();
    }
  }

 private:
  Catalog& catalog_;
  EntryId last_ = kNoEntry;
  uint64_t now_ms_ = 0;
  std::vector<EntryRef> to_move_;
};

}  // namespace ctxmem
