#include "index/index.h"

#include <gtest/gtest.h>

#include "tests/support.h"

namespace ctxmem {
namespace {

TEST(Index, AgreesWithAMapWhileItGrowsAndChurns) {
  constexpr uint64_t kKeys = 20'000;
  Index index(2 * kKeys);
  uint64_t cost = 0;
  const Names::Hold a = index.names.hold(0, "a", {}, cost);
  const Names::Hold b = index.names.hold(0, "b", {}, cost);
  const std::array spaces{a.space(), b.space()};
  const std::array labels{a.label(), b.label()};
  std::array<std::vector<EntryId>, 2> model{std::vector(kKeys, kNoEntry),
                                            std::vector(kKeys, kNoEntry)};
  size_t size = 0;
  size_t largest = 0;
  Random random(2);
  for (int step = 0; step < 150'000; ++step) {
    const size_t which = random.below(2);
    const uint64_t number = random.below(kKeys);
    EntryId& id = model[which][number];
    ASSERT_EQ(index.find(spaces[which], key_of(number)), id);
    if (id == kNoEntry) {
      id = index.create(key_of(number), labels[which]);
      largest = std::max(largest, ++size);
    } else {
      index.destroy(std::exchange(id, kNoEntry));
      --size;
    }
  }
  EXPECT_EQ(index.size(), size);
  EXPECT_EQ(index.end(), largest + 1) << "ids are used again";

  std::vector<Key> keys;
  for (uint64_t number = 0; number < kKeys; ++number) keys.push_back(key_of(number));
  for (const size_t which : {0, 1}) {
    std::vector<EntryId> found;
    while (found.size() < kKeys) {
      std::ranges::copy(index.find_group(spaces[which], Keys(keys).subspan(found.size())),
                        std::back_inserter(found));
    }
    EXPECT_EQ(found, model[which]);
  }
}

TEST(Index, AnUnnamedEntryLivesBesideItsSuccessor) {
  Index index(2);
  uint64_t cost = 0;
  const Names::Hold names = index.names.hold(0, "a", {}, cost);
  const SpaceId space = names.space();
  const EntryId first = index.create(key_of(1), names.label());
  index.unname(first);
  EXPECT_EQ(index.find(space, key_of(1)), kNoEntry);
  const EntryId second = index.create(key_of(1), names.label());
  EXPECT_EQ(index.room(), 0U);
  index.destroy(first);
  EXPECT_EQ(index.find(space, key_of(1)), second);
}

TEST(Index, ForgetsNamespacesAndLabelsWithTheirLastEntry) {
  uint64_t cost = 0;
  Index index(1);
  EntryId id = kNoEntry;
  {
    const std::string space(100, 'a');
    const Names::Hold before = index.names.hold(0, space, {"before", "", 0}, cost);
    const Names::Hold after = index.names.hold(0, space, {"after", "", 0}, cost);
    id = index.create(key_of(1), before.label());
    index.relabel(id, after.label());
  }
  EXPECT_EQ(index.names.labels().size(), 1U);
  EXPECT_EQ(index.label_of(index[id]).session, "after");
  EXPECT_GT(cost, 0U);
  index.destroy(id);
  EXPECT_TRUE(index.names.spaces().empty());
  EXPECT_TRUE(index.names.labels().empty());
  EXPECT_EQ(cost, 0U);
}

}  // namespace
}  // namespace ctxmem
