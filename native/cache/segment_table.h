#pragma once

#include <set>
#include <unordered_map>
#include <vector>

#include "index/entry.h"

namespace ctxmem {

using VolumeId = uint16_t;

// Sums over cold copies.
struct ColdTotals {
  uint64_t blocks = 0;
  uint64_t bytes = 0;
  uint64_t stored_bytes = 0;
  uint64_t overhead = 0;

  void add(const ColdTotals& more, int sign) {
    blocks += sign * more.blocks;
    bytes += sign * more.bytes;
    stored_bytes += sign * more.stored_bytes;
    overhead += sign * more.overhead;
  }
};

// The files of the cold tiers, and how much of each is live. Each volume's sealed segments are kept
// in order of age and of live share, so that reclaim finds its victims without a scan.
class SegmentTable {
 public:
  // What reclaim needs to know of a segment that takes no more records.
  struct Sealed {
    VolumeId volume = 0;
    uint64_t size = 0;
    // The bytes that a rewrite takes for each byte that ColdTotals counts. It is below 1 because
    // records share their names, while each is charged for them in full.
    double packing = 1;
  };

  struct Segment {
    uint64_t serial = 0;  // grows with time
    Tier tier = Tier::kFlash;
    bool online = true;
    ColdTotals totals;

    Sealed sealed;            // its size is 0 until then
    uint64_t live_bytes = 0;  // what a rewrite would take
    uint32_t bucket = 0;
    uint32_t place = 0;  // in its bucket
  };

  struct Candidate {
    SegmentId id;
    uint64_t live_bytes;
  };

  // Sums over a volume's sealed segments.
  struct Usage {
    uint64_t size = 0;
    uint64_t live_bytes = 0;
  };

  bool empty() const { return segments_.empty(); }
  bool contains(SegmentId id) const { return segments_.contains(id); }
  const Segment& at(SegmentId id) const { return segments_.at(id); }
  auto begin() const { return segments_.begin(); }
  auto end() const { return segments_.end(); }
  bool is_online(SegmentId id) const { return offline_ == 0 || at(id).online; }
  const std::array<ColdTotals, kTiers>& by_tier() const { return by_tier_; }

  // Adds a segment, or changes its tier.
  void set(SegmentId id, uint64_t serial, Tier tier);
  void set_online(SegmentId id, bool online);
  // Offers the segment to reclaim, on that volume and no longer on any other.
  void seal(SegmentId id, const Sealed& sealed);
  // Requires that no block has its cold copy there.
  void remove(SegmentId id);
  void count(SegmentId id, const ColdTotals& copies, int sign);

  Usage usage(VolumeId volume) const;
  // Up to `count` sealed segments. The first are the emptiest, to within 1/kBuckets of their size.
  std::vector<Candidate> emptiest(VolumeId volume, size_t count) const;
  std::vector<Candidate> oldest(VolumeId volume, size_t count) const;

 private:
  static constexpr uint32_t kBuckets = 256;

  struct Volume {
    Usage usage;
    std::array<std::vector<SegmentId>, kBuckets> by_live_share;
    std::set<std::pair<uint64_t, SegmentId>> by_serial;
  };

  static uint64_t live_bytes_of(const Segment& segment);
  static uint32_t bucket_of(const Segment& segment);
  void enter_bucket(SegmentId id, Segment& segment);
  void leave_bucket(const Segment& segment);
  void unseal(SegmentId id, Segment& segment);

  std::unordered_map<SegmentId, Segment> segments_;
  std::vector<Volume> volumes_;
  std::array<ColdTotals, kTiers> by_tier_{};
  size_t offline_ = 0;
};

}  // namespace ctxmem
