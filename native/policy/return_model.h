#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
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

  using Row = std::array<double, kBins>;

  // What an idle chain of one kind is worth at each age.
  struct Worth {
    explicit Worth(const Row& worths);
    // The bin in [first, end) that is worth least; of equal ones, the oldest.
    uint32_t least_bin(uint32_t first, uint32_t end) const;

    Row by_bin;
    std::array<uint8_t, kBins> least_up_to{};  // least_bin(0, bin + 1)
  };
  using Worths = std::vector<Worth>;  // by kind

  // The time from one request of a chain to its next.
  struct IdleInterval {
    uint64_t since_ms = 0;
    double epoch = 0;  // when it began, in half-lives
    uint32_t serial = 0;
    uint32_t kind = 0;
  };

  // Weighted counts of intervals, by the bin in which they ended or were last seen.
  struct LifeTable {
    Row ended{};
    Row yield{};
    Row unfinished{};
  };

  // A copy of what has been observed. Fitting takes about a millisecond, so it is done on such a
  // copy, outside the store's lock.
  struct Observations {
    // Each of these stands for `count` intervals that are still open.
    void add_open(const std::vector<IdleInterval>& open, double count);
    Worths fit() const;

    std::map<uint32_t, LifeTable> by_kind;
    double epoch = 0;  // at which an interval has the weight 1
    uint64_t now_ms = 0;
  };

  ReturnModel();

  IdleInterval begin(uint32_t kind, uint64_t now_ms);
  // `yield` is the share of the chain's blocks that would have hit, had they been kept.
  void end(const IdleInterval& interval, uint64_t now_ms, double yield);
  // The chain is forgotten, so the interval's end will not be seen.
  void abandon(const IdleInterval& interval, uint64_t now_ms);

  // Whether enough intervals have begun since the last fit. The more are open, the more it takes.
  bool stale(size_t open_intervals) const;
  Observations observations(uint64_t now_ms) const { return {tables_, scaled_at_, now_ms}; }
  void mark_fitted() { fitted_at_ = serial_; }
  void swap_worths(Worths& worths) { worths_.swap(worths); }
  // Replaces the life tables with those of an earlier run.
  void restore(const std::map<uint32_t, LifeTable>& tables, double usual_span);
  double usual_span() const { return usual_span_; }

  const Worth& worths(uint32_t kind) const { return worths_[kind]; }

  static uint32_t bin_of(uint64_t age_ms);
  // The youngest age in the bin.
  static uint64_t age_of(uint32_t bin);

 private:
  double weight(const IdleInterval& interval) const;

  std::map<uint32_t, LifeTable> tables_;
  Worths worths_;
  uint32_t serial_ = 0;  // wraps round, so only differences count
  uint32_t fitted_at_ = 0;
  double epoch_ = 0;
  double scaled_at_ = 0;
  double usual_span_ = 0;  // how many intervals begin, on average, while one is open
};

}  // namespace ctxmem
