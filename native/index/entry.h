#pragma once

#include <algorithm>

#include "base/relaxed.h"
#include "dram/arena.h"
#include "types/block.h"
#include "types/rank.h"

namespace ctxmem {

using EntryId = uint32_t;
using SpaceId = uint32_t;
using LabelId = uint32_t;
using TenantId = uint16_t;
using SegmentId = uint32_t;
constexpr EntryId kNoEntry = 0;
constexpr SegmentId kSegmentIds = 1 << 24;

// The two eviction orders.
enum class Order : uint8_t { kDram = 0, kCold = 1 };

// An entry's place in one eviction order; see LeafLru. Readers never follow the links.
struct LruNode {
  EntryId older = kNoEntry;
  EntryId newer = kNoEntry;
  uint32_t children : 31 = 0;  // members of this order that name the entry as their parent
  uint32_t member : 1 = 0;
};

// Where a block's cold copy lies.
struct Location {
  SegmentId segment = 0;
  uint32_t offset = 0;
  uint32_t length = 0;
  bool operator==(const Location&) const = default;
};

// When a block was last used, and flags that a use sets or clears. They share one word, so that a
// reader records a use with a single store.
class LastUse {
 public:
  static constexpr uint8_t kReused = 1;     // since the cold copy was written
  static constexpr uint8_t kPromising = 2;  // it or its chain has been asked for again
  // It was used together with a child, and only the child was moved in that order.
  static constexpr uint8_t with_child(Order order) { return 4 << static_cast<int>(order); }
  // It is first in line to leave that order.
  static constexpr uint8_t demoted(Order order) { return 16 << static_cast<int>(order); }

  uint64_t ms() const { return word_ >> kFlagBits; }
  bool has(uint8_t flag) const { return (word_ & flag) != 0; }

  void set(uint8_t flag, bool on) { word_.update(on ? word_ | flag : word_ & ~uint64_t{flag}); }
  void set_ms(uint64_t ms) { word_.update(ms << kFlagBits | static_cast<uint8_t>(word_)); }
  // Replaces every flag. It keeps a later time that another reader has recorded.
  void record(uint64_t now_ms, uint8_t flags) {
    word_.update(std::max(now_ms, ms()) << kFlagBits | kReused | kPromising | flags);
  }

 private:
  static constexpr int kFlagBits = 8;
  Relaxed<uint64_t> word_;
};

// The number of transfers and queues that use an entry. Its memory stays put while there are any.
// Readers pin and unpin side by side.
class PinCount {
 public:
  uint32_t count() const { return word_.load(std::memory_order_relaxed) & ~kPrefetched; }
  void pin() { word_.fetch_add(1, std::memory_order_relaxed); }
  void unpin() { word_.fetch_sub(1, std::memory_order_relaxed); }
  bool unpin_unless_last() {
    for (uint32_t word = word_.load(std::memory_order_relaxed); (word & ~kPrefetched) > 1;) {
      if (word_.compare_exchange_weak(word, word - 1, std::memory_order_relaxed)) return true;
    }
    return false;
  }

  // This flag shares the word since exactly one reader must see it and clear it.
  void mark_prefetched() { word_.fetch_or(kPrefetched, std::memory_order_relaxed); }
  bool take_prefetched() {
    return (word_.load(std::memory_order_relaxed) & kPrefetched) != 0 &&
           (word_.fetch_and(~kPrefetched, std::memory_order_relaxed) & kPrefetched) != 0;
  }

 private:
  static constexpr uint32_t kPrefetched = 1U << 31;
  std::atomic<uint32_t> word_ = 0;
};

// A key that the node knows. It need not have a payload: it may be awaited, or be the parent of
// a block that has one. Fields change only under a WriteLock, unless a comment says otherwise.
struct Entry {
  Key key{};
  SpaceId space = 0;
  LabelId label = 0;
  EntryId parent = kNoEntry;  // changes only while the entry is in no eviction order
  uint32_t size = 0;
  Arena::Run run{};

  // Readers change these three.
  LastUse used;
  Relaxed<ChainId> chain = kNoChain;  // that used it last
  PinCount pins;

  uint8_t codec = 0;               // of the cold copy; opaque here
  bool named : 1 = false;          // find() reaches it; a dropped entry lives on until its pins go
  bool resident : 1 = false;       // `run` holds its payload
  bool stand_in : 1 = false;       // ties later puts of an overlong chain to its stored head
  bool dirty : 1 = false;          // pinned by write-behind
  bool loading : 1 = false;        // pinned while a tier fills `run`
  bool suspect : 1 = false;        // its last load failed, so a put replaces it
  bool purged : 1 = false;         // its memory is zeroed when it goes
  bool held : 1 = false;           // pinned for a session, so it does not expire
  bool unpin_awaited : 1 = false;  // work was put off for its pins, so the last needs a WriteLock
  // It came back from the DRAM file with a cold copy, whose row may not have been adopted yet.
  bool expects_row : 1 = false;
  uint8_t tier_bits : 2 = 0;  // see tier()

  // A PolicyLock is enough to change these two, so readers must not look at them.
  uint8_t : 0;
  uint8_t parked : 2 = 0;  // one bit for each Order
  bool prefetch_queued : 1 = false;

  LruNode dram;
  LruNode cold;  // a member exactly while `location` is valid
  Location location;
  // Its neighbours among the entries of its label.
  EntryId earlier = kNoEntry;
  EntryId later = kNoEntry;

  // The tier that its cold copy is counted under.
  Tier tier() const { return static_cast<Tier>(tier_bits); }
  bool stored() const { return named && (resident || cold.member); }
  bool ordered() const { return dram.member || cold.member; }
  bool has_children() const { return dram.children > 0 || cold.children > 0; }
};
static_assert(sizeof(Entry) == 104, "with its hash slot, a block must cost under 128 bytes");

// Sums over a set of stored blocks.
struct BlockTotals {
  uint64_t bytes = 0;
  uint32_t blocks = 0;  // each counts once, however many tiers have it
  uint32_t dram_blocks = 0;
  std::array<uint32_t, kTiers> cold_blocks{};

  void count(const Entry& entry, int sign) {
    bytes += sign * int64_t{entry.size};
    blocks += sign;
    if (entry.resident) dram_blocks += sign;
    if (entry.cold.member) cold_blocks[entry.tier_bits] += sign;
  }

  void operator+=(const BlockTotals& more) {
    bytes += more.bytes;
    blocks += more.blocks;
    dram_blocks += more.dram_blocks;
    for (size_t tier = 0; tier < kTiers; ++tier) cold_blocks[tier] += more.cold_blocks[tier];
  }
};

}  // namespace ctxmem
