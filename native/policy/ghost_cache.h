#pragma once

#include "base/system.h"
#include "index/store_lock.h"
#include "types/block.h"

namespace ctxmem {

// Why the blocks that left most recently have left. It keeps a fingerprint of each, in four bytes,
// and only explains misses: no block is ever served from it.
class GhostCache {
 public:
  // With a `capacity` of 0 it remembers nothing.
  explicit GhostCache(size_t capacity);

  // A namespace's part of a fingerprint.
  uint64_t stamp_of(std::string_view space) const;
  void note(uint64_t stamp, const Key& key, LookupOutcome why) WRITES_INDEX;
  LookupOutcome recall(uint64_t stamp, const Key& key) const READS_INDEX;

 private:
  // One cache line, newest first. A slot is a fingerprint above a LookupOutcome, or 0.
  using Bucket = std::array<uint32_t, 16>;
  struct Place {
    Bucket* bucket = nullptr;
    uint32_t slot = 0;
  };

  Place place_of(uint64_t stamp, const Key& key) const;
  void settle();

  Mapping memory_;
  uint64_t seed_ = random_u64();
  // The latest note is written only at the next, so that an eviction does not wait for memory.
  Place latest_;
};

}  // namespace ctxmem
