#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace ctxmem {

// Learns how long chains stay idle, and from that what an idle chain is worth. Not thread-safe.
//
// It keeps a life table for each kind of chain, over bins of log age, so no time scale is built in.
// The worth is the Gittins index: the most hits per block and millisecond that keeping the chain
// for any further time can be expected to give.
class ReturnModel {
 public:
  // A kind with few observations borrows from the others of its family.
  static constexpr uint32_t kFamilies = 6;
  static constexpr uint32_t kKindsInFamily = 32;
  static constexpr uint32_t kKinds = kFamilies * kKindsInFamily;
  static constexpr uint32_t kBins = 108;  // the last starts at about a day

  // A stretch of idleness.
  struct IdleInterval {
    uint32_t kind = 0;
    uint64_t since_ms = 0;
    uint64_t serial = 0;
  };

  ReturnModel();

  IdleInterval begin(uint32_t kind, uint64_t now_ms) { return {kind, now_ms, ++serial_}; }
  // `yield` is the share of the chain's blocks that would have hit, had they been kept.
  void end(const IdleInterval& interval, uint64_t now_ms, double yield);
  // The chain is forgotten, so the interval's end will not be seen.
  void abandon(const IdleInterval& interval, uint64_t now_ms);

  // Learning costs time in proportion to the open intervals, so it waits for news in proportion.
  bool stale(size_t open_intervals) const;
  void learn(const std::vector<IdleInterval>& open, uint64_t now_ms);

  double worth(uint32_t kind, uint32_t bin) const { return worth_[kind][bin]; }

  static uint32_t bin_of(uint64_t age_ms);
  // The youngest age in the bin.
  static uint64_t age_of(uint32_t bin);

 private:
  using Row = std::array<double, kBins>;
  // Weighted counts of intervals, by the bin in which they ended or were last seen.
  struct Table {
    Row ended{};
    Row yield{};
    Row unfinished{};
    bool used = false;
  };
  struct Hazard {
    Row ends{};
    Row yield{};
  };

  double weight(const IdleInterval& interval) const;
  static Hazard prior();
  static Hazard hazard_of(const Table& table, const Hazard& prior);
  static Row worth_of(const Hazard& hazard);

  std::vector<Table> tables_{kKinds};
  std::vector<Row> worth_;
  uint64_t serial_ = 0;
  uint64_t learnt_at_ = 0;
  uint64_t scaled_at_ = 0;  // the serial that has the weight 1
};

}  // namespace ctxmem
