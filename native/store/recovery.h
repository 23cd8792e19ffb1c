#pragma once

#include "store/core.h"

namespace ctxmem {

class Store;

// The store as a node with a DRAM file sees it: it brings back the blocks that an earlier process
// left, checks them, and saves what changes too often to be written through. Thread-safe.
//
// A block that has come back is listed and counted at once. Its payload is compared with its
// checksum before anything relies on it, which is a get, a duplicate put's ok, or write-behind.
class Recovery {
 public:
  struct Report {
    uint64_t kept = 0;
    uint64_t dropped = 0;  // expired, purged meanwhile, or beyond the size of the index
    uint64_t damaged_records = 0;
    bool was_incomplete = false;
  };
  struct Failures {
    uint64_t damaged;     // blocks that did not match their checksums
    uint64_t unrecorded;  // blocks for whose records the file had no room
  };
  enum class Progress : uint8_t { kWorking, kWaiting, kDone };
  // Whether a tombstone with a serial above `obeyed` matches such blocks. No lock is held.
  using IsVoid = std::function<bool(const std::string& space, const Label&, uint64_t obeyed)>;

  Recovery(Store& store, StoreCore& core) : store_(store), core_(core) {}

  // Must be called once on a store with a DRAM file: after TierPort::enable() and after a peer's
  // segment has been added, and before the first request. Rows may be adopted before or after it.
  // `is_void` is asked only if the file has missed a tombstone.
  Report restore(uint64_t latest_tombstone, const IsVoid& is_void);
  // Says that the blocks in DRAM obey every tombstone up to that serial.
  void note_tombstone(uint64_t serial);

  // Checks those of the blocks that are still unverified. As a rule there are none.
  void verify(std::string_view space, Keys keys) {
    if (catalog_.records && catalog_.records->unverified_blocks() > 0) verify_keys(space, keys);
  }
  // Takes a short step in the background. It queues blocks that have no cold copy for write-behind,
  // and verifies the rest. kWaiting means that only the former is left, and cannot go on now.
  // `may_write_behind` should be false until every row has been adopted.
  Progress advance(bool may_write_behind);
  // Saves the policy's state, and the times of use of the next part of the index or of all of it.
  void checkpoint(bool all);
  Failures failures() const {
    return {catalog_.totals.damaged_in_dram, catalog_.totals.unrecorded};
  }

 private:
  class Restorer;

  void verify_keys(std::string_view space, Keys keys);
  void verify_entries(std::span<const EntryId> ids);
  bool queue_unwritten() REQUIRES(background_);

  Store& store_;
  StoreCore& core_;
  Catalog& catalog_ = core_.catalog;
  Mutex background_;  // It is taken before the store's lock.
  // An id may since have become another block's, to which the same steps do no harm.
  std::deque<EntryId> unwritten_ GUARDED_BY(background_);
  std::deque<EntryId> unverified_ GUARDED_BY(background_);
  EntryId next_to_save_ GUARDED_BY(background_) = 1;
};

}  // namespace ctxmem
