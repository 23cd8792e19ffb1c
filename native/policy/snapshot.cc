#include "policy/snapshot.h"

#include <algorithm>
#include <cstring>

namespace ctxmem {
namespace {

// An encoding is floats: the version, three scalars, and then the three rows of every kind.
constexpr float kSnapshotVersion = 1;
constexpr size_t kScalars = 4;
constexpr size_t kFloatsPerKind = size_t{3} * ReturnModel::kBins;
constexpr size_t kFloats = kScalars + ReturnModel::kKinds * kFloatsPerKind;
constexpr float kLargestFloat = 1e18F;

}  // namespace

std::string PolicySnapshot::encode() const {
  std::vector<float> floats{kSnapshotVersion, static_cast<float>(returns),
                            static_cast<float>(usual_log_gap), static_cast<float>(usual_span)};
  floats.resize(kFloats);
  for (const auto& [kind, table] : observations.by_kind) {
    float* out = &floats[kScalars + kind * kFloatsPerKind];
    for (const auto* row : {&table.ended, &table.yield, &table.unfinished}) {
      out = std::ranges::copy(*row, out).out;
    }
  }
  return {reinterpret_cast<const char*>(floats.data()), kFloats * sizeof(float)};
}

std::optional<PolicySnapshot> PolicySnapshot::decode(std::string_view bytes) {
  if (bytes.size() != kFloats * sizeof(float)) return std::nullopt;
  std::vector<float> floats(kFloats);
  std::memcpy(floats.data(), bytes.data(), bytes.size());
  const auto sound = [](float value) { return value >= 0 && value <= kLargestFloat; };
  if (floats[0] != kSnapshotVersion || !std::ranges::all_of(floats, sound)) return std::nullopt;

  PolicySnapshot snapshot{static_cast<uint64_t>(floats[1]), floats[2], floats[3], {}};
  for (uint32_t kind = 0; kind < ReturnModel::kKinds; ++kind) {
    const float* in = &floats[kScalars + kind * kFloatsPerKind];
    if (std::all_of(in, in + kFloatsPerKind, [](float count) { return count == 0; })) continue;
    ReturnModel::LifeTable& table = snapshot.observations.by_kind[kind];
    for (auto* row : {&table.ended, &table.yield, &table.unfinished}) {
      in = std::ranges::copy_n(in, ReturnModel::kBins, row->begin()).in;
    }
  }
  return snapshot;
}

}  // namespace ctxmem
