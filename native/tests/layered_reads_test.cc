// Gets that read cold blocks a span at a time.
#include <thread>

#include "tests/test_store.h"

namespace ctxmem {
namespace {

class LayeredReadsTest : public testing::TestWithParam<Policy> {
 protected:
  static constexpr size_t kDramBlocks = 128;
  static constexpr uint32_t kLayers = 8;
  static constexpr uint32_t kSpan = kBlock / kLayers;

  LayeredReadsTest() {
    port.enable();
    port.add_segment(1, 1, Tier::kFlash);
  }
  ~LayeredReadsTest() override { port.close(); }

  std::vector<Key> cold_chain(size_t blocks) {
    std::vector<Key> keys = keys_from(next_key_, blocks);
    std::vector<Row> rows;
    for (size_t i = 0; i < blocks; ++i) {
      rows.push_back({keys[i], keys[i > 0 ? i - 1 : 0], 0, next_key_++, 1, kBlock});
      rows.back().has_parent = i > 0 ? 1 : 0;
    }
    port.adopt(1, {std::array{Origin{std::string(kSpace), {}}}, rows});
    return keys;
  }

  // Returns whether the store said that it is crowded.
  bool get_layer(Keys keys, uint32_t layer) {
    bool crowded = false;
    while (!keys.empty()) {
      const Lease lease = store.read(kSpace, keys, Millis(60'000), {layer * kSpan, kSpan});
      EXPECT_EQ(std::ranges::count(lease.statuses(), Status::kOk), lease.count());
      crowded |= lease.crowded();
      keys = keys.subspan(lease.count());
    }
    ++store.now_ms;
    return crowded;
  }

  TestStore store{Store::Settings{.capacity = kDramBlocks * kBlock, .retention = {GetParam()}}};
  TierPort& port = store.tier_port();
  std::atomic<size_t> loads = 0;

 private:
  uint32_t next_key_ = 1;
  const std::jthread tier_{[this] {
    while (const auto batch = port.take_loads(Tier::kFlash, kGiB, 1000)) {
      loads += batch->rows.size();
      port.loaded(*batch, std::vector(batch->rows.size(), TierPort::Outcome::kFilled));
    }
  }};
};

TEST_P(LayeredReadsTest, LoadsThatFitEvictOnlyWhatIsFinished) {
  for (int round = 0; round < 4; ++round) {
    const std::array chains{cold_chain(50), cold_chain(50)};
    for (uint32_t layer = 0; layer < kLayers; ++layer) {
      for (const auto& keys : chains) EXPECT_FALSE(get_layer(keys, layer));
    }
  }
  EXPECT_EQ(loads, 400U);
}

TEST_P(LayeredReadsTest, EachLayerLoadsLittleMoreThanWhatDoesNotFit) {
  const std::array chains{cold_chain(50), cold_chain(50), cold_chain(50)};
  bool crowded = false;
  for (uint32_t layer = 0; layer < kLayers; ++layer) {
    for (const auto& keys : chains) crowded |= get_layer(keys, layer);
  }
  EXPECT_TRUE(crowded);
  EXPECT_LE(loads, 150 + (kLayers - 1) * (150 - kDramBlocks + kDramBlocks / 8));
}

TEST_P(LayeredReadsTest, AnAbandonedLoadCrowdsNothing) {
  get_layer(cold_chain(100), 0);
  store.now_ms += 60'000;
  EXPECT_FALSE(get_layer(cold_chain(100), 0));
}

TEST_P(LayeredReadsTest, AVersionLastsOnlyAsLongAsTheColdCopy) {
  const std::vector<Key> keys = cold_chain(2);
  const std::vector<uint64_t> before = store.versions(kSpace, keys);
  EXPECT_TRUE(before[0] != 0 && before[0] != before[1]);
  get_layer(keys, 0);
  EXPECT_EQ(store.versions(kSpace, keys), before);

  port.purge({});
  store.put(Keys(keys).first(1));
  EXPECT_EQ(store.versions(kSpace, keys), (std::vector<uint64_t>{0, 0}));
  // The same id and offset now stand for another record.
  port.remove_segments(std::array<SegmentId, 1>{1});
  port.add_segment(1, 2, Tier::kFlash);
  const auto batch = port.take_dirty(kGiB, 1, {});
  batch->rows[0].offset = batch->rows[0].length = 1;
  port.written(*batch, 1, batch->rows);
  const uint64_t after = store.versions(kSpace, keys)[0];
  EXPECT_TRUE(after != 0 && after != before[0]);
}

INSTANTIATE_TEST_SUITE_P(Policies, LayeredReadsTest,
                         testing::Values(Policy::kAdaptive, Policy::kLru));

}  // namespace
}  // namespace ctxmem
