#include "policy/return_model.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace ctxmem {
namespace {

using Row = ReturnModel::Row;
using LifeTable = ReturnModel::LifeTable;
constexpr uint32_t kBins = ReturnModel::kBins;

constexpr double kBinsPerOctave = 4;
// In intervals. Each counts by when it began, so that short and long ones fade alike.
constexpr double kShortestHalfLife = 16384;
// With many live chains the half-life grows, or an interval would have faded before it ended.
constexpr double kSpansPerHalfLife = 4;
constexpr double kSpanSmoothing = 1.0 / 4096;
// A prior counts as this many intervals.
constexpr double kPriorWeight = 8;
// The same chance of a return in every bin makes worth fall with age, which is LRU.
constexpr double kPriorChance = 1.0 / 64;
constexpr uint64_t kLeastIntervalsPerFit = 64;
constexpr uint64_t kOpenIntervalsPerNewOne = 32;

const auto kEdges = []() noexcept {
  std::array<uint64_t, kBins + 1> edges{};
  for (uint32_t bin = 1; bin < edges.size(); ++bin) {
    const auto edge = static_cast<uint64_t>(std::exp2(bin / kBinsPerOctave));
    edges[bin] = edge > edges[bin - 1] ? edge : edges[bin - 1] + 1;
  }
  return edges;
}();

// An age's four leading bits and their position. Ages that share them span at most two bins.
constexpr uint32_t leading_bits(uint64_t age_ms) noexcept {
  const auto dropped = static_cast<uint32_t>(std::bit_width(age_ms >> 4));
  return 8 * dropped + static_cast<uint32_t>(age_ms >> dropped);
}

const auto kOldestBinByLeadingBits = []() noexcept {
  std::array<uint8_t, leading_bits(UINT64_MAX) + 1> bins{};
  for (uint32_t bin = 0; bin < kBins; ++bin) {
    for (size_t bits = leading_bits(kEdges[bin]); bits < bins.size(); ++bits) {
      bins[bits] = static_cast<uint8_t>(bin);
    }
  }
  return bins;
}();

// For an interval that reaches a bin: the chance that it ends there, and its expected yield.
struct Hazard {
  Row ends{};
  Row yield{};
};

Hazard prior_hazard() {
  Hazard prior;
  prior.ends.fill(kPriorChance);
  prior.yield.fill(kPriorChance);
  return prior;
}

Hazard hazard_of(const LifeTable& table, const Hazard& prior) {
  Hazard hazard;
  double older = 0;
  for (uint32_t bin = kBins; bin-- > 0;) {
    const double at_risk = older + table.ended[bin] + table.unfinished[bin] / 2 + kPriorWeight;
    hazard.ends[bin] = (table.ended[bin] + kPriorWeight * prior.ends[bin]) / at_risk;
    hazard.yield[bin] = (table.yield[bin] + kPriorWeight * prior.yield[bin]) / at_risk;
    older += table.ended[bin] + table.unfinished[bin];
  }
  return hazard;
}

ReturnModel::Worth worth_of(const Hazard& hazard) {
  Row worth{};
  for (uint32_t first = 0; first < kBins; ++first) {
    double idle = 1;
    double hits = 0;
    double time = 0;
    for (uint32_t bin = first; bin < kBins; ++bin) {
      hits += idle * hazard.yield[bin];
      time +=
          idle * (1 - hazard.ends[bin] / 2) * static_cast<double>(kEdges[bin + 1] - kEdges[bin]);
      idle *= 1 - hazard.ends[bin];
      if (hits > worth[first] * time) worth[first] = hits / time;
    }
  }
  return ReturnModel::Worth(worth);
}

}  // namespace

ReturnModel::Worth::Worth(const Row& worths) : by_bin(worths) {
  for (uint8_t bin = 1; bin < kBins; ++bin) {
    const uint8_t younger = least_up_to[bin - 1];
    least_up_to[bin] = by_bin[younger] < by_bin[bin] ? younger : bin;
  }
}

uint32_t ReturnModel::Worth::least_bin(uint32_t first, uint32_t end) const {
  if (least_up_to[end - 1] >= first) return least_up_to[end - 1];
  uint32_t bin = end - 1;
  for (uint32_t younger = bin; younger-- > first;) {
    if (by_bin[younger] < by_bin[bin]) bin = younger;
  }
  return bin;
}

void ReturnModel::Observations::add_open(const std::vector<IdleInterval>& open, double count) {
  std::array<LifeTable*, kKinds> tables{};  // saves a search of the map for each interval
  for (const IdleInterval& interval : open) {
    LifeTable*& table = tables[interval.kind];
    if (table == nullptr) table = &by_kind[interval.kind];
    const uint64_t age_ms = now_ms - std::min(now_ms, interval.since_ms);
    table->unfinished[bin_of(age_ms)] += count * std::exp2(interval.epoch - epoch);
  }
}

ReturnModel::Worths ReturnModel::Observations::fit() const {
  Worths worths;
  worths.reserve(kKinds);
  for (uint32_t first = 0; first < kKinds; first += kKindsInFamily) {
    const auto begin = by_kind.lower_bound(first);
    const auto end = by_kind.lower_bound(first + kKindsInFamily);
    LifeTable pooled;
    for (auto kind = begin; kind != end; ++kind) {
      for (uint32_t bin = 0; bin < kBins; ++bin) {
        pooled.ended[bin] += kind->second.ended[bin];
        pooled.yield[bin] += kind->second.yield[bin];
        pooled.unfinished[bin] += kind->second.unfinished[bin];
      }
    }
    const Hazard family = hazard_of(pooled, prior_hazard());
    worths.resize(first + kKindsInFamily, worth_of(family));
    for (auto kind = begin; kind != end; ++kind) {
      worths[kind->first] = worth_of(hazard_of(kind->second, family));
    }
  }
  return worths;
}

ReturnModel::ReturnModel() {
  static const Worth kUntaught = worth_of(hazard_of({}, prior_hazard()));
  worths_.assign(kKinds, kUntaught);
}

uint32_t ReturnModel::bin_of(uint64_t age_ms) {
  const uint32_t bin = kOldestBinByLeadingBits[leading_bits(age_ms)];
  return bin - (age_ms < kEdges[bin] ? 1 : 0);
}

uint64_t ReturnModel::age_of(uint32_t bin) { return kEdges[bin]; }

double ReturnModel::weight(const IdleInterval& interval) const {
  return std::exp2(interval.epoch - scaled_at_);
}

ReturnModel::IdleInterval ReturnModel::begin(uint32_t kind, uint64_t now_ms) {
  epoch_ += 1 / std::max(kShortestHalfLife, kSpansPerHalfLife * usual_span_);
  if (epoch_ - scaled_at_ > 1.0 / 8) {
    const double fade = std::exp2(scaled_at_ - epoch_);
    for (auto& [used_kind, table] : tables_) {
      for (Row* row : {&table.ended, &table.yield, &table.unfinished}) {
        for (double& count : *row) count *= fade;
      }
    }
    scaled_at_ = epoch_;
  }
  return {now_ms, epoch_, ++serial_, kind};
}

void ReturnModel::end(const IdleInterval& interval, uint64_t now_ms, double yield) {
  usual_span_ += (static_cast<double>(serial_ - interval.serial) - usual_span_) * kSpanSmoothing;
  LifeTable& table = tables_[interval.kind];
  const uint32_t bin = bin_of(now_ms - interval.since_ms);
  table.ended[bin] += weight(interval);
  table.yield[bin] += weight(interval) * yield;
}

void ReturnModel::abandon(const IdleInterval& interval, uint64_t now_ms) {
  tables_[interval.kind].unfinished[bin_of(now_ms - interval.since_ms)] += weight(interval);
}

bool ReturnModel::stale(size_t open_intervals) const {
  return serial_ - fitted_at_ >= kLeastIntervalsPerFit + open_intervals / kOpenIntervalsPerNewOne;
}

void ReturnModel::restore(const std::map<uint32_t, LifeTable>& tables, double usual_span) {
  tables_ = tables;
  usual_span_ = usual_span;
}

}  // namespace ctxmem
