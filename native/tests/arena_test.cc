#include "dram/arena.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "tests/support.h"

namespace ctxmem {
namespace {

// Knows of each granule whether it is taken.
class ArenaModel {
 public:
  explicit ArenaModel(const Arena& arena)
      : arena_(arena), taken_(arena.capacity() / Arena::kGranule) {}

  void mark(Arena::Run run, size_t size, bool taken) {
    std::vector<Bytes> pieces;
    arena_.locate(run, size, pieces);
    size_t total = 0;
    for (const Bytes piece : pieces) {
      const size_t offset = piece.data() - arena_.memory().data();
      ASSERT_EQ(offset % Arena::kGranule, 0U);
      for (size_t at = offset; at < offset + piece.size(); at += Arena::kGranule) {
        ASSERT_NE(std::exchange(taken_.at(at / Arena::kGranule), taken), taken);
      }
      total += piece.size();
    }
    ASSERT_EQ(total, size);
  }

  size_t free_bytes() const { return std::ranges::count(taken_, 0) * Arena::kGranule; }
  bool has_gap_for(size_t size) const {
    return !std::ranges::search_n(taken_, Arena::footprint(size) / Arena::kGranule, 0).empty();
  }

 private:
  const Arena& arena_;
  std::vector<uint8_t> taken_;
};

TEST(Arena, AgreesWithAModel) {
  Arena arena(64 * kKiB);
  ArenaModel model(arena);
  Random random(1);
  std::vector<std::pair<Arena::Run, size_t>> live;
  size_t in_pieces = 0;
  for (int step = 0; step < 10'000 && !HasFailure(); ++step) {
    const size_t size = random.between(1, random.one_in(4) ? 8000 : 400);
    if (Arena::footprint(size) > arena.free_bytes() || (!live.empty() && random.one_in(4))) {
      const auto [run, freed] = random.take(live);
      model.mark(run, freed, false);
      arena.free(run, freed);
    } else {
      const auto whole = arena.allocate_whole(size);
      ASSERT_EQ(whole.has_value(), model.has_gap_for(size));
      in_pieces += whole ? 0 : 1;
      live.emplace_back(whole ? *whole : arena.allocate_pieces(size), size);
      model.mark(live.back().first, size, true);
    }
    ASSERT_EQ(arena.free_bytes(), model.free_bytes());
  }
  EXPECT_GT(in_pieces, 100U);

  for (const auto& [run, size] : live) arena.free(run, size);
  EXPECT_TRUE(arena.allocate_whole(arena.capacity()));
}

TEST(Arena, UsesOnlyWholeGranules) {
  Arena arena(1000);
  EXPECT_FALSE(arena.allocate_whole(961));
  EXPECT_TRUE(arena.allocate_whole(960));
  EXPECT_EQ(arena.free_bytes(), 0U);
}

}  // namespace
}  // namespace ctxmem
