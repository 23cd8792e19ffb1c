#include "index/index.h"

#include <gtest/gtest.h>

#include "tests/support.h"

namespace ctxmem {
namespace {

TEST(Index, AgreesWithAMapWhileItGrowsAndChurns) {
  constexpr uint64_t kKeys = 20'000;
  Index index(2 * kKeys);
  uint64_t cost = 0;
  const std::array spaces{index.spaces.acquire("a", &cost, 0), index.spaces.acquire("b", &cost, 0)};
  const LabelId label = index.labels.acquire({}, &cost, 0);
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
      id = index.create(spaces[which], key_of(number), label);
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
    std::vector<EntryId> found(kKeys);
    index.find_all(spaces[which], keys, found.data());
    EXPECT_EQ(found, model[which]);
  }
}

TEST(Index, AnUnnamedEntryLivesBesideItsSuccessor) {
  Index index(2);
  uint64_t cost = 0;
  const SpaceId space = index.spaces.acquire("a", &cost, 0);
  const LabelId label = index.labels.acquire({}, &cost, 0);
  const EntryId first = index.create(space, key_of(1), label);
  index.unname(first);
  EXPECT_EQ(index.find(space, key_of(1)), kNoEntry);
  const EntryId second = index.create(space, key_of(1), label);
  EXPECT_EQ(index.room(), 0U);
  index.destroy(first);
  EXPECT_EQ(index.find(space, key_of(1)), second);
}

TEST(Index, ForgetsNamespacesAndLabelsWithTheirLastEntry) {
  uint64_t cost = 0;
  Index index(1);
  EntryId id = kNoEntry;
  {
    const Interner<std::string>::Hold space(index.spaces, "a", &cost, 1);
    const Interner<TenantLabel>::Hold before(index.labels, {{"before", "", 0}}, &cost, 1);
    const Interner<TenantLabel>::Hold after(index.labels, {{"after", "", 0}}, &cost, 1);
    id = index.create(space.id(), key_of(1), before.id());
    index.relabel(id, after.id());
  }
  EXPECT_EQ(index.labels.all().size(), 1U);
  EXPECT_EQ(index.labels[index[id].label].session, "after");
  index.destroy(id);
  EXPECT_TRUE(index.spaces.all().empty());
  EXPECT_TRUE(index.labels.all().empty());
}

}  // namespace
}  // namespace ctxmem
