#include "tests/test_store.h"

namespace ctxmem {
namespace {

TEST(Eviction, TakesTheLeastRecentlyUsed) {
  TestStore store(4);
  const auto keys = keys_from(1, 4);
  store.put(keys, {.chain = false});
  store.lookup(kSpace, keys_from(1, 1));
  store.read(kSpace, keys_from(3, 1));
  store.put_others(2);
  EXPECT_EQ(store.presence(keys), "1010");
}

TEST(Eviction, PayloadFillsTheArenaAfterTheBlockSizeChanges) {
  constexpr size_t kBlocks = 4096;
  TestStore store(kBlocks);
  Random random(3);
  uint64_t next = 0;
  for (const uint32_t size : {1024, 9000, 2500, 16384, 1500, 5000}) {
    std::vector<Key> keys = keys_from(next, kBlocks * kBlock / size + 1);
    next += keys.size();
    for (const Key& key : keys) {
      ASSERT_EQ(store.put({&key, 1}, {.size = size}), 1U);
      if (size == 1024) continue;  // still filling up
      ASSERT_GE(store.counter("dram_bytes"), kBlocks * kBlock * 95 / 100) << size;
    }
    // In scattered order, so that the next evictions leave holes that do not touch.
    while (!keys.empty()) {
      const Key key = random.take(keys);
      const Lease lease = store.read(kSpace, {&key, 1});
      ASSERT_TRUE(lease.statuses()[0] != Status::kOk ||
                  block_holds(lease, 0, number_of(key), size));
    }
  }
  store.expect_no_leak();
}

TEST(Eviction, AChainStoredOverManyCallsLosesItsTailFirst) {
  TestStore store(8);
  const auto chain = keys_from(1, 8);
  store.put_in_calls(chain, 2);
  store.put_others(3);
  EXPECT_EQ(store.presence(chain), "11111000");
}

TEST(Eviction, AChainStoredOutOfOrderLosesItsTailFirst) {
  std::array<uint64_t, 4> order{0, 1, 2, 3};
  do {
    TestStore store(8);
    for (const uint64_t call : order) {
      store.put(keys_from(2 * call + 1, 2), {.parent = key_of(2 * call)});
    }
    store.put_others(3);
    ASSERT_EQ(store.presence(keys_from(1, 8)), "11111000") << testing::PrintToString(order);
    store.expect_no_leak();
  } while (std::ranges::next_permutation(order).found);
}

TEST(Eviction, UsingATailKeepsItsHead) {
  TestStore store(6);
  store.put(keys_from(1, 3));
  store.put(keys_from(4, 3));
  store.read(kSpace, keys_from(3, 1));
  store.put_others(2);
  EXPECT_EQ(store.presence(keys_from(1, 6)), "111100");
}

TEST(Eviction, AnOverlongChainKeepsItsHead) {
  for (const size_t per_call : {1, 3, 8, 30}) {
    TestStore store(8);
    const auto chain = keys_from(1, 30);
    for (int attempt = 0; attempt < 2; ++attempt) {
      store.put_in_calls(chain, per_call);
      EXPECT_EQ(store.lookup(kSpace, chain), 8U) << per_call;
    }
    EXPECT_EQ(store.begin(keys_from(31, 1), {.parent = chain.back()}).statuses()[0], Status::kFull);
    store.expect_no_leak();
  }
}

TEST(Eviction, AnOverlongChainKeepsItsHeadBesideAnotherTransfer) {
  TestStore store(9);
  const Reservation other = store.begin(keys_from(100, 1));
  const auto chain = keys_from(1, 30);
  store.put_in_calls(chain, 3);
  EXPECT_EQ(store.lookup(kSpace, chain), 8U);
}

TEST(Eviction, MaxBlocksBoundsTheIndex) {
  TestStore store(100, 4);
  const auto keys = keys_from(1, 7);
  EXPECT_EQ(store.put(keys, {.chain = false}), 7U);
  EXPECT_EQ(store.presence(keys), "0001111");
  store.expect_no_leak();
}

TEST(Eviction, AChainLongerThanMaxBlocksKeepsItsHead) {
  TestStore store(100, 8);
  const auto chain = keys_from(1, 30);
  store.put_in_calls(chain, 3);
  EXPECT_EQ(store.lookup(kSpace, chain), 7U) << "one entry stands in for the rest";
  store.expect_no_leak();
}

TEST(Eviction, ReachesBlocksThatNameEachOtherAsParents) {
  for (const size_t length : {1, 2, 5}) {
    TestStore store(8);
    const auto ring = keys_from(1, length);
    EXPECT_EQ(store.put(ring, {.parent = ring.back()}), length);
    store.expect_no_leak();
    for (size_t i = 0; i < length; ++i)
      store.put({&ring[i], 1}, {.parent = ring[(i + 1) % length]});
    store.expect_no_leak();
  }
}

TEST(Eviction, LeavesOnlyPrefixesOfAForestOfConversations) {
  TestStore store(64);
  Random random(4);
  std::vector<std::vector<Key>> chains{{}};
  for (uint64_t step = 1; step <= 2000; ++step) {
    std::vector<Key> chain =
        chains[chains.size() - 1 - random.below(std::min<size_t>(chains.size(), 12))];
    const std::string presence = store.presence(chain);
    ASSERT_EQ(presence.find("01"), std::string::npos) << presence << " at step " << step;

    if (random.one_in(3)) chain.resize(random.below(chain.size() + 1));
    for (const Key& key : keys_from(100 * step, random.between(1, 20))) chain.push_back(key);
    store.put_in_calls(chain, random.between(1, 9));
    ASSERT_EQ(store.lookup(kSpace, chain), std::min<size_t>(chain.size(), 64));
    chains.push_back(chain);
  }
  store.expect_no_leak();
}

TEST(Eviction, GoesOnAfterEachInterruptionUntilThereIsRoom) {
  constexpr size_t kLong = 6000;
  constexpr uint32_t kSmall = Arena::kGranule;
  TestStore store(Store::Settings{.capacity = kLong * kSmall, .max_blocks = kLong});
  ASSERT_EQ(store.put(keys_from(0, kLong), {.size = kSmall}), kLong);
  // To find the first leaf, it must pass over the whole chain. Then half of the chain must go.
  EXPECT_EQ(store.put_others(1, kLong / 2 * kSmall), 1U);
  EXPECT_EQ(store.lookup(kSpace, keys_from(0, kLong)), kLong / 2);
  store.allow({{"", {.quota = 2048 * kKiB / 8, .share = 1}}});
  EXPECT_EQ(store.put_others(1, kSmall), 1U);
  EXPECT_LE(store.counter("index_entries"), 1024U);
}

TEST(Eviction, UnderLruMovesUnrelatedBlocksInTheOrderOfTheirKeys) {
  constexpr size_t kRoom = 150;
  TestStore store(Store::Settings{
      .capacity = kRoom * kBlock, .max_blocks = 1000, .retention = {.policy = Policy::kLru}});
  Random random(1);
  std::vector<Key> oldest_first;
  for (int step = 0; step < 200; ++step) {
    std::vector<Key> keys = keys_from(random.below(200), random.between(1, 100));
    if (random.one_in(2)) std::swap(keys.front(), keys[random.below(keys.size())]);
    const bool puts = random.one_in(3);
    if (puts) store.put(keys, {.chain = false});
    const auto found = puts ? std::vector(keys.size(), Status::kOk) : store.exists(kSpace, keys);
    for (size_t i = 0; i < keys.size(); ++i) {
      const bool known = std::erase(oldest_first, keys[i]) > 0;
      ASSERT_EQ(found[i] == Status::kOk, known || puts) << step;
      if (known || puts) oldest_first.push_back(keys[i]);
    }
    while (oldest_first.size() > kRoom) oldest_first.erase(oldest_first.begin());
    // A commit makes the new blocks newer than the put's duplicates, so a use restores the order.
    if (puts) store.exists(kSpace, keys);
  }
}

// A lookup moves only the last block of its chain. The result must be as if it had moved them all.
TEST(Eviction, UnderLruTakesExactlyTheLeafThatWasUsedLongestAgo) {
  constexpr size_t kRoom = 40;
  using Path = std::vector<Key>;
  for (uint64_t seed = 0; seed < 8; ++seed) {
    TestStore store(Store::Settings{
        .capacity = kRoom * kBlock, .max_blocks = 1000, .retention = {.policy = Policy::kLru}});
    Random random(seed);
    std::map<Path, uint64_t> used;
    for (int step = 0; step < 300; ++step) {
      Path keys;
      for (uint64_t number = 1, length = random.between(1, 7); keys.size() < length;) {
        keys.push_back(key_of(number = 2 * number + random.below(2)));
      }
      ++store.now_ms;
      size_t expected = 0;
      const auto path_to = [&](size_t depth) { return Path(keys.begin(), keys.begin() + depth); };
      while (expected < keys.size() && used.contains(path_to(expected + 1))) ++expected;
      ASSERT_EQ(store.lookup(kSpace, keys), expected) << seed << " " << step;
      const size_t depth = random.one_in(3) ? expected : keys.size();
      if (depth > expected) {
        store.put(Keys(keys).subspan(expected),
                  {.parent = expected > 0 ? std::optional(keys[expected - 1]) : std::nullopt});
      }
      for (size_t i = 1; i <= depth; ++i) used[path_to(i)] = store.now_ms;
      // Of the blocks that were used longest ago, the deepest is a leaf.
      while (used.size() > kRoom) {
        used.erase(std::ranges::min_element(used, {}, [](const auto& block) {
          return std::pair(block.second, -std::ssize(block.first));
        }));
      }
    }
  }
}

}  // namespace
}  // namespace ctxmem
