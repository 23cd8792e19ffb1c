// The index with many blocks that are only on a cold tier.
#include <numeric>

#include "tests/test_store.h"

namespace ctxmem {
namespace {

class ColdIndexTest : public testing::Test {
 protected:
  ColdIndexTest() {
    port.enable();
    for (const SegmentId segment : {1, 2}) port.add_segment(segment, segment, Tier::kFlash);
  }

  static std::vector<Row> rows_of(Keys keys, bool chain) {
    std::vector<Row> rows;
    for (uint32_t i = 0; i < keys.size(); ++i) {
      rows.push_back({.key = keys[i],
                      .parent = keys[i > 0 ? i - 1 : 0],
                      .offset = i * kBlock,
                      .length = kBlock - i % 100,
                      .size = kBlock,
                      .has_parent = static_cast<uint8_t>(chain && i > 0)});
    }
    return rows;
  }

  // Reads each block once, and checks that the tier is asked for its row.
  void load_each(Keys keys, std::span<const Row> rows, SegmentId segment) {
    for (size_t i = 0; i < keys.size(); ++i) {
      const Lease late = store.read(kSpace, keys.subspan(i, 1));
      ASSERT_EQ(late.statuses()[0], Status::kBusy);
      const auto batch = port.take_loads(Tier::kFlash, kGiB, 1);
      const Row& row = batch->rows.at(0);
      ASSERT_TRUE(row.key == keys[i] && batch->segments[0] == segment &&
                  row.offset == rows[i].offset && row.length == rows[i].length);
      port.loaded(*batch, std::array{TierPort::Outcome::kFilled});
    }
  }

  double bytes_a_block() {
    return static_cast<double>(port.index_bytes()) / static_cast<double>(store.counter("blocks"));
  }

  const std::vector<Origin> origins{{std::string(kSpace), {"session", "salt", 0}}};
  TestStore store{16};
  TierPort& port = store.tier_port();
};

TEST_F(ColdIndexTest, ABlockTakesAtMost64BytesAlsoAfterItWasMovedAndRead) {
  for (const bool chain : {true, false}) {
    SCOPED_TRACE(chain);
    const std::vector<Key> keys = keys_from(1, 8000);
    std::vector<Row> rows = rows_of(keys, chain);
    port.adopt(1, {origins, rows});
    EXPECT_LE(bytes_a_block(), 64);

    std::vector<uint32_t> offsets;
    for (const Row& row : rows) offsets.push_back(row.offset + 7);
    port.relocate(1, {origins, rows}, 2, offsets);
    for (Row& row : rows) row.offset += 7;
    load_each(Keys(keys).first(2000), rows, 2);
    EXPECT_LE(bytes_a_block(), 64);
    EXPECT_EQ(port.purge({.salt = "salt"}), keys.size());
    EXPECT_EQ(store.counter("index_entries"), 0U);
  }
}

TEST_F(ColdIndexTest, AChainAdoptedInAnyOrderIsTrimmedFromItsTail) {
  constexpr size_t kPiece = 10;
  const std::vector<Key> keys = keys_from(1, 100 * kPiece);
  std::vector<Row> rows = rows_of(keys, true);
  std::vector<size_t> pieces(keys.size() / kPiece);
  std::iota(pieces.begin(), pieces.end(), 0);
  for (Random random(1); !pieces.empty();) {
    port.adopt(1, {origins, std::span(rows).subspan(random.take(pieces) * kPiece, kPiece)});
  }
  for (size_t left = keys.size(); left > 0; left -= 50) {
    const std::vector<Status> statuses = store.peek(kSpace, keys);
    ASSERT_EQ(std::ranges::find(statuses, Status::kMissing) - statuses.begin(), left);
    ASSERT_EQ(port.trim(UINT64_MAX, 50), 50U);
  }
  EXPECT_EQ(store.counter("index_entries"), 0U);
}

TEST_F(ColdIndexTest, RowsThatDescribeCyclesCanAllBeTrimmed) {
  Random random(2);
  const std::vector<Key> keys = keys_from(1, 24);
  std::vector<Row> rows = rows_of(keys, true);
  for (int step = 0; step < 3000; ++step) {
    Row row = rows[random.below(rows.size())];
    row.parent = keys[random.below(keys.size())];
    // This takes a block from the middle of a chain, or gives one a new parent.
    random.one_in(2) ? port.relocate(1, {origins, {&row, 1}}, 0, {})
                     : port.adopt(1, {origins, {&row, 1}});
    if (step % 100 != 99) continue;
    port.trim(UINT64_MAX);
    ASSERT_EQ(store.counter("index_entries"), 0U);
  }
}

TEST_F(ColdIndexTest, APurgeBySaltTakesExactlyItsBlocks) {
  constexpr size_t kLabels = 3 * StoreLock::kStep;
  const std::vector<Key> keys = keys_from(1, kLabels);
  std::vector<Row> rows = rows_of(keys, false);
  std::vector<Origin> many;
  for (uint32_t i = 0; i < kLabels; ++i) {
    rows[i].origin = i;
    many.push_back({i + 1 < kLabels ? "other" : std::string(kSpace),
                    {std::to_string(i + 1000), i % 2 == 1 ? "odd" : "", 0}});
  }
  port.adopt(1, {many, rows});
  EXPECT_EQ(port.purge({.salt = "odd", .spaces = {{std::string(kSpace)}}}), 1U);
  EXPECT_EQ(port.purge({.session = "1001", .salt = "odd"}), 1U);
  EXPECT_EQ(port.purge({.salt = "odd"}), kLabels / 2 - 2);
  EXPECT_EQ(store.totals({.salt = ""}).blocks, kLabels / 2);
  EXPECT_EQ(store.counter("blocks"), kLabels / 2);
}

}  // namespace
}  // namespace ctxmem
