#include "cache/segment_table.h"

#include <gtest/gtest.h>

#include <map>

#include "tests/support.h"

namespace ctxmem {
namespace {

TEST(SegmentTable, RanksEachVolumesSealedSegmentsAsAModelDoes) {
  constexpr uint64_t kSize = 255'000;  // each bucket is a thousand bytes wide
  struct Known {
    std::optional<VolumeId> volume;
    uint64_t blocks = 0;
  };
  const ColdTotals one{1, 1000, 900, 100};
  Random random(1);
  SegmentTable table;
  std::map<SegmentId, Known> model;
  for (int step = 0; step < 3000; ++step) {
    const auto id = static_cast<SegmentId>(random.between(1, 40));
    if (!model.contains(id)) table.set(id, id, Tier::kFlash);
    Known& known = model[id];
    const uint64_t wanted = random.one_in(4) ? 0 : random.below(255);
    for (; known.blocks < wanted; ++known.blocks) table.count(id, one, 1);
    for (; known.blocks > wanted; --known.blocks) table.count(id, one, -1);
    if (random.one_in(3)) table.seal(id, {known.volume.emplace(random.below(2)), kSize, 1});
    if (wanted == 0 && random.one_in(2)) {
      table.remove(id);
      model.erase(id);
    }

    const auto volume = static_cast<VolumeId>(random.below(3));
    std::vector<SegmentId> by_age;
    std::multiset<uint64_t> live;
    uint64_t total = 0;
    for (const auto& [other, state] : model) {
      if (state.volume != volume) continue;
      by_age.push_back(other);
      total += *live.insert(state.blocks * 1000);
    }
    ASSERT_EQ(table.usage(volume).size, by_age.size() * kSize);
    ASSERT_EQ(table.usage(volume).live_bytes, total);
    const auto emptiest = table.emptiest(volume, 5);
    const auto oldest = table.oldest(volume, 5);
    ASSERT_EQ(emptiest.size(), std::min<size_t>(5, by_age.size()));
    ASSERT_EQ(oldest.size(), emptiest.size());
    auto least = live.begin();
    for (size_t i = 0; i < emptiest.size(); ++i) {
      ASSERT_EQ(emptiest[i].live_bytes, *least++);
      ASSERT_EQ(emptiest[i].live_bytes, model.at(emptiest[i].id).blocks * 1000);
      ASSERT_EQ(oldest[i].id, by_age[i]);
    }
  }
}

}  // namespace
}  // namespace ctxmem
