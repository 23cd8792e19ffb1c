#pragma once

#include <deque>
#include <map>
#include <unordered_map>

#include "base/hash.h"
#include "base/mutex.h"
#include "base/system.h"
#include "routing/marks.h"

namespace ctxmem {

// The lookups in one namespace, which need not hold any block.
struct Interest {
  uint64_t asked = 0;
  uint64_t found = 0;
  uint64_t last_ms = 0;
};
using Interests = std::map<std::string, Interest, std::less<>>;

// One tenant's latest lookups, for `ctxmem explain` and `ctxmem doctor`. A lookup names no session,
// so it gets that of the put which then brings its last key.
//
// It is thread-safe, and is called outside the store's lock.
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
    uint32_t first = 0;  // The keys before this one were left to other nodes.
    uint32_t found = 0;  // the length of the stored prefix, if those have them
    uint32_t late = 0;   // of those, in the gets that followed
    uint32_t lost = 0;
    LookupOutcome next = LookupOutcome::kDram;  // of the first block that is missing
  };

  // An engine asks again while a request queues, and once for each rank: the last answer stands.
  void note_lookup(Turn turn) EXCLUDES(mutex_);
  void note_interest(std::string_view space, const Interest& more) EXCLUDES(mutex_);
  void note_put(Keys keys, uint64_t session) EXCLUDES(mutex_);
  // A get that followed the turn with this `end` was late for some blocks, or did not find them.
  void note_failed_get(uint64_t end, uint32_t late, uint32_t lost) EXCLUDES(mutex_);

  // The last `most` turns, oldest first.
  std::vector<Turn> turns(size_t most = kCapacity) const EXCLUDES(mutex_);
  // Of the namespaces that were asked for most recently.
  Interests interests() const EXCLUDES(mutex_);

 private:
  // Seeded, since clients choose keys, and could crowd them into one bucket.
  struct Hash {
    uint64_t seed;
    size_t operator()(uint64_t mark) const { return fold_multiply(mark ^ seed, kGoldenRatio); }
  };
  using TurnsByEnd = std::unordered_map<uint64_t, Turn*, Hash>;

  mutable Mutex mutex_;
  std::deque<Turn> turns_ GUARDED_BY(mutex_);
  TurnsByEnd latest_ GUARDED_BY(mutex_){0, Hash{random_u64()}};
  Interests interests_ GUARDED_BY(mutex_);
};

}  // namespace ctxmem
