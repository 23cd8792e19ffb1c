#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <vector>

#include "base/system.h"

namespace ctxmem {

// How long requests of one kind took. Thread-safe.
class Latency {
 public:
  // Bucket i ends at this many nanoseconds times 2^i, and the last has no end.
  static constexpr uint64_t kFirstBound = 10'000;
  static constexpr size_t kBuckets = 22;

  // Adds the time from its construction to its destruction.
  class Timer {
   public:
    explicit Timer(Latency& latency) : latency_(latency) {}
    Timer(const Timer&) = delete;
    Timer& operator=(const Timer&) = delete;
    ~Timer() { latency_.add(Steady::now() - began_); }

   private:
    Latency& latency_;
    Steady::time_point began_ = Steady::now();
  };

  void add(std::chrono::nanoseconds time) {
    const auto ns = static_cast<uint64_t>(std::max<int64_t>(1, time.count()));
    ++counts_[std::min<size_t>(kBuckets - 1, std::bit_width((ns - 1) / kFirstBound))];
    total_ns_ += ns;
  }

  std::vector<uint64_t> counts() const { return {counts_.begin(), counts_.end()}; }
  uint64_t total_ns() const { return total_ns_; }

 private:
  std::array<std::atomic<uint64_t>, kBuckets> counts_{};
  std::atomic<uint64_t> total_ns_ = 0;
};

}  // namespace ctxmem
