#include "policy/return_model.h"

#include <algorithm>
#include <cmath>

namespace ctxmem {
namespace {

constexpr double kBinsPerOctave = 4;
// In intervals. Each counts by when it began, so that short and long ones fade alike.
constexpr double kHalfLife = 16384;
// A prior counts as this many intervals.
constexpr double kPriorWeight = 8;
// The same chance of a return in every bin makes worth fall with age, which is LRU.
constexpr double kPriorChance = 1.0 / 64;
constexpr uint64_t kLeastNews = 64;
constexpr uint64_t kOpenIntervalsPerNews = 32;

const auto kEdges = []() noexcept {
  std::array<uint64_t, ReturnModel::kBins + 1> edges{};
  for (uint32_t bin = 1; bin < edges.size(); ++bin) {
    const auto edge = static_cast<uint64_t>(std::exp2(bin / kBinsPerOctave));
    edges[bin] = edge > edges[bin - 1] ? edge : edges[bin - 1] + 1;
  }
  return edges;
}();

}  // namespace

ReturnModel::ReturnModel() {
  static const Row kUntaught = worth_of(hazard_of({}, prior()));
  worth_.assign(kKinds, kUntaught);
}

ReturnModel::Hazard ReturnModel::prior() {
  Hazard prior;
  prior.ends.fill(kPriorChance);
  prior.yield.fill(kPriorChance);
  return prior;
}

uint32_t ReturnModel::bin_of(uint64_t age_ms) {
  const auto* const above = std::upper_bound(kEdges.begin(), kEdges.end() - 1, age_ms);
  return static_cast<uint32_t>(above - kEdges.begin() - 1);
}

uint64_t ReturnModel::age_of(uint32_t bin) { return kEdges[bin]; }

double ReturnModel::weight(const IdleInterval& interval) const {
  return std::exp2(static_cast<double>(static_cast<int64_t>(interval.serial - scaled_at_)) /
                   kHalfLife);
}

void ReturnModel::end(const IdleInterval& interval, uint64_t now_ms, double yield) {
  if (static_cast<double>(serial_ - scaled_at_) > kHalfLife / 8) {
    const double fade = 1 / weight({.serial = serial_});
    for (Table& table : tables_) {
      for (Row* row : {&table.ended, &table.yield, &table.unfinished}) {
        for (double& count : *row) count *= fade;
      }
    }
    scaled_at_ = serial_;
  }
  Table& table = tables_[interval.kind];
  const uint32_t bin = bin_of(now_ms - interval.since_ms);
  table.ended[bin] += weight(interval);
  table.yield[bin] += weight(interval) * yield;
  table.used = true;
}

void ReturnModel::abandon(const IdleInterval& interval, uint64_t now_ms) {
  tables_[interval.kind].unfinished[bin_of(now_ms - interval.since_ms)] += weight(interval);
  tables_[interval.kind].used = true;
}

bool ReturnModel::stale(size_t open_intervals) const {
  return serial_ - learnt_at_ >= kLeastNews + open_intervals / kOpenIntervalsPerNews;
}

ReturnModel::Hazard ReturnModel::hazard_of(const Table& table, const Hazard& prior) {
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

ReturnModel::Row ReturnModel::worth_of(const Hazard& hazard) {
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
  return worth;
}

void ReturnModel::learn(const std::vector<IdleInterval>& open, uint64_t now_ms) {
  learnt_at_ = serial_;
  std::vector<Table> tables = tables_;
  for (const IdleInterval& interval : open) {
    tables[interval.kind].unfinished[bin_of(now_ms - interval.since_ms)] += weight(interval);
    tables[interval.kind].used = true;
  }
  for (uint32_t first = 0; first < kKinds; first += kKindsInFamily) {
    Table pooled;
    for (uint32_t kind = first; kind < first + kKindsInFamily; ++kind) {
      for (uint32_t bin = 0; tables[kind].used && bin < kBins; ++bin) {
        pooled.ended[bin] += tables[kind].ended[bin];
        pooled.yield[bin] += tables[kind].yield[bin];
        pooled.unfinished[bin] += tables[kind].unfinished[bin];
      }
    }
    const Hazard family = hazard_of(pooled, prior());
    const Row usual = worth_of(family);
    for (uint32_t kind = first; kind < first + kKindsInFamily; ++kind) {
      worth_[kind] = tables[kind].used ? worth_of(hazard_of(tables[kind], family)) : usual;
    }
  }
}

}  // namespace ctxmem
