#pragma once

#include <deque>
#include <unordered_map>

#include "base/hash.h"
#include "base/system.h"
#include "types/block.h"

namespace ctxmem {

// One tenant's latest lookups, for `ctxmem explain`. A lookup names no session, so it gets that of
// the put which then brings its last key. Not thread-safe.
class LookupLog {
 public:
  static constexpr size_t kCapacity = 16384;

  struct Turn {
    uint64_t time_ms = 0;
    uint64_t stamp = 0;    // of the namespace
    uint64_t end = 0;      // mark_of the last key
    uint64_t session = 0;  // a hash, so that no name outlives a purge; 0: not known
    Key last_found{};
    uint32_t asked = 0;
    uint32_t found = 0;  // the length of the stored prefix
    uint32_t late = 0;   // of those, in the gets that followed
    uint32_t lost = 0;
    LookupOutcome next = LookupOutcome::kDram;  // of the first block that is missing
  };

  static uint64_t mark_of(const Key& key);

  // An engine asks again while a request queues, and once for each rank: the last answer stands.
  void note_lookup(Turn turn);
  void note_put(Keys keys, uint64_t session);
  std::deque<Turn>& turns() { return turns_; }

 private:
  // Seeded, since clients choose keys, and could crowd them into one bucket.
  struct Hash {
    uint64_t seed;
    size_t operator()(uint64_t mark) const { return fold_multiply(mark ^ seed, kGoldenRatio); }
  };

  std::deque<Turn> turns_;
  std::unordered_map<uint64_t, Turn*, Hash> latest_{0, Hash{random_u64()}};  // by `end`
};

}  // namespace ctxmem
