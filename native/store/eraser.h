#pragma once

#include <condition_variable>

#include "base/system.h"
#include "cache/catalog.h"

namespace ctxmem {

// Zeroes what a purge must erase from DRAM: the memory of the purged blocks, and any free memory
// that blocks have left. Only purges and the sweep call it, so no request waits for that work.
//
// Its methods release the lock while they write.
class Eraser {
 public:
  Eraser(Catalog& catalog, std::condition_variable_any& changed)
      : catalog_(catalog), changed_(changed) {}

  // Zeroes and frees the purged blocks that are no longer pinned.
  void erase_blocks(WriteLock& lock) WRITES_INDEX;
  // Has erase_all() go through the free memory again.
  void include_free_memory() WRITES_INDEX { free_cursor_ = 0; }
  // Also zeroes free memory, and returns false if it has not finished that by the deadline.
  bool erase_all(WriteLock& lock, Steady::time_point deadline) WRITES_INDEX;

 private:
  void erase_some(WriteLock& lock) WRITES_INDEX;

  Catalog& catalog_;
  std::condition_variable_any& changed_;
  uint64_t free_cursor_ = catalog_.arena.capacity();
};

}  // namespace ctxmem
