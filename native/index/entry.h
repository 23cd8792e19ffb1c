#pragma once

#include <algorithm>

#include "base/relaxed.h"
#include "dram/arena.h"
#include "types/block.h"
#include "types/priority.h"

namespace ctxmem {

using EntryId = uint32_t;
using SpaceId = uint32_t;
using LabelId = uint32_t;
using TenantId = uint16_t;
using SegmentId = uint32_t;
constexpr EntryId kNoEntry = 0;
// The width of the numbers of entries, labels, details and cold runs.
constexpr int kIdBits = 29;
constexpr uint32_t kIdMask = (1U << kIdBits) - 1;
constexpr SegmentId kSegmentIds = 1 << 24;

// The two eviction orders.
enum class Order : uint8_t { kDram = 0, kCold = 1 };

// An entry's place in one eviction order; see LeafLru. A PolicyLock is enough to change it, so
// readers must not look at it.
struct LruNode {
  EntryId older : 31 = kNoEntry;
  uint32_t parked : 1 = 0;
  EntryId newer : 31 = kNoEntry;
  uint32_t prefetch_queued : 1 = 0;  // LoadQueue keeps this in the cold order's node.
};

// Where a block's cold copy lies.
struct Location {
  SegmentId segment = 0;
  uint32_t offset = 0;
  uint32_t length = 0;
  bool operator==(const Location&) const = default;
};

struct ColdCopy {
  Location location;
  uint8_t codec = 0;         // opaque here
  Tier tier = Tier::kFlash;  // that it is counted under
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

  // It has 42 bits, which hold Unix time until the year 2109.
  uint64_t ms() const { return word_ >> kTimeShift; }
  bool has(uint8_t flag) const { return (word_ & flag) != 0; }

  void set(uint8_t flag, bool on) { word_.update(on ? word_ | flag : word_ & ~uint64_t{flag}); }
  void set_ms(uint64_t ms) { word_.update(ms << kTimeShift | (word_ & (kSpare | kFlags))); }
  // Replaces every flag. It keeps a later time that another reader has recorded.
  [[gnu::always_inline]] void record(uint64_t now_ms, uint8_t flags) {
    const uint64_t word = word_;
    const uint64_t stamped = std::max(now_ms << kTimeShift | (word & kSpare), word & ~kFlags);
    word_.update(stamped | kReused | kPromising | flags);
  }

 private:
  friend class Index;

  // The Index keeps 16 bits of its own here. They change only under a WriteLock, so readers that
  // race with each other all write back the same ones.
  uint16_t spare() const { return static_cast<uint16_t>(word_ >> kSpareShift); }
  void set_spare(uint16_t bits) { word_.update((word_ & ~kSpare) | uint64_t{bits} << kSpareShift); }

  static constexpr int kSpareShift = 6;
  static constexpr int kTimeShift = kSpareShift + 16;
  static constexpr uint64_t kFlags = (uint64_t{1} << kSpareShift) - 1;
  static constexpr uint64_t kSpare = uint64_t{UINT16_MAX} << kSpareShift;
  Relaxed<uint64_t> word_;
};

// The number of transfers and queues that use an entry. Its memory stays put while there are any.
// Readers pin and unpin side by side.
class PinCount {
 public:
  uint32_t count() const { return word_.load(std::memory_order_relaxed) & kCount; }
  void pin() { word_.fetch_add(1, std::memory_order_relaxed); }
  void unpin() { word_.fetch_sub(1, std::memory_order_relaxed); }
  bool unpin_unless_last() {
    for (uint32_t word = word_.load(std::memory_order_relaxed); (word & kCount) > 1;) {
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

  // Whether the latest get stopped short of the block's end. Readers set this too.
  bool partly_read() const { return (word_.load(std::memory_order_relaxed) & kPartlyRead) != 0; }
  void set_partly_read(bool on) {
    if (partly_read() == on) return;
    on ? word_.fetch_or(kPartlyRead, std::memory_order_relaxed)
       : word_.fetch_and(~kPartlyRead, std::memory_order_relaxed);
  }

 private:
  static constexpr uint32_t kPrefetched = 1U << 31;
  static constexpr uint32_t kPartlyRead = 1U << 30;
  static constexpr uint32_t kCount = kPartlyRead - 1;
  std::atomic<uint32_t> word_ = 0;
};

// A node's neighbours in its label's list; see Index.
struct LabelLinks {
  uint32_t earlier = 0;
  uint32_t later = 0;
};

// A key that the node knows. It need not have a payload: it may be awaited, or be the parent of
// a block that has one. Fields change only under a WriteLock, unless a comment says otherwise.
//
// It holds only what differs from one idle cold block to the next. The Index has the rest, in the
// entry's ColdRun and in its EntryDetails.
class Entry {
 public:
  // Whether find() reaches it. A dropped entry lives on until its pins go.
  bool named() const { return (state() & kNamed) != 0; }
  // Whether its payload is in DRAM.
  bool resident() const { return (state() & kResident) != 0; }
  // Whether it has a cold copy, and so is in the cold order.
  bool has_location() const { return (state() & kLocated) != 0; }
  bool stored() const { return named() && (state() & (kResident | kLocated)) != 0; }
  // It changes only while the entry is in no eviction order.
  EntryId parent() const { return parentless_in_run_ ? kNoEntry : previous_; }
  // Whether its last load failed, so that a put replaces it.
  bool suspect() const { return suspect_; }
  void set_suspect(bool suspect) { suspect_ = suspect; }

  Key key{};
  // Readers change these two.
  LastUse used;
  Relaxed<ChainId> chain = kNoChain;  // that used it last
  LruNode cold;

 private:
  friend class Index;

  static constexpr uint32_t kNamed = 1U << kIdBits;
  static constexpr uint32_t kResident = 2U << kIdBits;
  static constexpr uint32_t kLocated = 4U << kIdBits;
  static constexpr uint32_t kMostColdChildren = 7;

  uint32_t state() const { return compact_ ? kNamed | kLocated : word_; }
  uint32_t details_id() const { return compact_ ? 0 : word_ & kIdMask; }

  // In a compact entry, the low bits of its place in its run. In any other, its state above the
  // number of its details.
  uint32_t word_ = 0;
  uint32_t owner_ : kIdBits = 0;    // its cold run if it has a location, and otherwise its label
  uint32_t cold_children_ : 3 = 0;  // while it is compact
  // The entry before it in its cold run, which is its parent unless it has none.
  EntryId previous_ : kIdBits = kNoEntry;
  bool parentless_in_run_ : 1 = false;
  bool compact_ : 1 = false;  // It has no details: it is named, cold, and otherwise idle.
  bool suspect_ : 1 = false;
};
static_assert(sizeof(Entry) == 48, "with its hash slot, a cold block must cost under 64 bytes");

// What an entry needs unless it is an idle cold block. The rules for changes are as for an Entry.
struct EntryDetails {
  Arena::Run run{};
  mutable PinCount pins;  // Readers change this.

  bool in_dram_order : 1 = false;
  bool stand_in : 1 = false;       // ties later puts of an overlong chain to its stored head
  bool dirty : 1 = false;          // pinned by write-behind
  bool loading : 1 = false;        // pinned while a tier fills `run`
  bool purged : 1 = false;         // its memory is zeroed when it goes
  bool held : 1 = false;           // pinned for a session, so it does not expire
  bool unpin_awaited : 1 = false;  // work was put off for its pins, so the last needs a WriteLock
  // It came back from the DRAM file with a cold copy, whose row may not have been adopted yet.
  bool expects_row : 1 = false;

  LruNode dram;

  // The rest is the Index's own.
  uint32_t size = 0;
  std::array<uint32_t, 2> children{};  // by Order: its members that name the entry as their parent
  uint32_t place = 0;                  // what `word_` holds while the entry is compact
  LabelLinks links;                    // while it has no location
};
static_assert(sizeof(EntryDetails) == 48, "a block in DRAM must cost under 118 bytes");

// What totals need to know of a block.
struct BlockSummary {
  uint32_t size = 0;
  bool resident = false;
  std::optional<Tier> cold_tier;
};

// Sums over a set of stored blocks.
struct BlockTotals {
  uint64_t bytes = 0;
  uint32_t blocks = 0;  // each counts once, however many tiers have it
  uint32_t dram_blocks = 0;
  std::array<uint32_t, kTiers> cold_blocks{};

  void count(const BlockSummary& block, int sign) {
    bytes += sign * int64_t{block.size};
    blocks += sign;
    if (block.resident) dram_blocks += sign;
    if (block.cold_tier) cold_blocks[static_cast<size_t>(*block.cold_tier)] += sign;
  }

  void operator+=(const BlockTotals& more) {
    bytes += more.bytes;
    blocks += more.blocks;
    dram_blocks += more.dram_blocks;
    for (size_t tier = 0; tier < kTiers; ++tier) cold_blocks[tier] += more.cold_blocks[tier];
  }
};

}  // namespace ctxmem
