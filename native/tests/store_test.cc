#include <future>

#include "tests/test_store.h"

namespace ctxmem {
namespace {

TEST(Store, ShowsABlockOnlyOnceItIsCommittedAndOnlyInItsNamespace) {
  TestStore store(4);
  const auto keys = keys_from(1, 2);
  Reservation reservation = store.begin(keys, {.size = 100});
  write_block(reservation, 1, 7);
  EXPECT_EQ(store.presence(keys), "00");
  store.commit(reservation);
  EXPECT_EQ(store.lookup(kSpace, keys), 2U);
  EXPECT_TRUE(block_holds(store.read(kSpace, keys), 1, 7, 100));
  EXPECT_EQ(store.lookup("another", keys), 0U);
}

TEST(Store, AnAbandonedPutLeavesNothing) {
  TestStore store(4);
  store.begin(keys_from(1, 3), {.parent = key_of(0)});
  EXPECT_EQ(store.counter("index_entries"), 0U);
  EXPECT_EQ(store.counter("dram_free_bytes"), 4 * kBlock);
  store.expect_no_leak();
}

TEST(Store, TakesEmptyBatches) {
  TestStore store(1);
  EXPECT_EQ(store.begin({}, {.parent = key_of(0)}).count(), 0U);
  EXPECT_EQ(store.read(kSpace, {}).count(), 0U);
  EXPECT_EQ(store.lookup(kSpace, {}), 0U);
  EXPECT_EQ(store.counter("index_entries"), 0U);
}

TEST(Store, LookupStopsAtTheFirstMiss) {
  TestStore store(600);
  const auto stored = keys_from(1, 600);
  store.put(stored);
  for (const size_t gap : {0, 1, 255, 256, 257, 512, 599}) {
    auto keys = stored;
    keys[gap] = key_of(0);
    EXPECT_EQ(store.lookup(kSpace, keys), gap);
  }
}

TEST(Store, TheFirstWriterToCommitWins) {
  TestStore store(4);
  const auto keys = keys_from(1, 1);
  Reservation slow = store.begin(keys, {.size = 200});
  Reservation quick = store.begin(keys, {.size = 100});
  write_block(quick, 0, 1);
  store.commit(quick);
  write_block(slow, 0, 2);
  store.commit(slow);
  EXPECT_EQ(slow.statuses()[0], Status::kOk);
  EXPECT_TRUE(block_holds(store.read(kSpace, keys), 0, 1, 100));
  EXPECT_EQ(store.begin(keys).statuses()[0], Status::kOk);
  EXPECT_EQ(store.counter("put_duplicate_blocks_total"), 2U);
  store.expect_no_leak();
}

TEST(Store, AWriterOutlivesItsRivalsDeath) {
  TestStore store(4);
  const auto keys = keys_from(1, 1);
  std::optional<Reservation> dying(store.begin(keys));
  Reservation living = store.begin(keys);
  dying.reset();
  store.commit(living);
  EXPECT_EQ(store.presence(keys), "1");
}

TEST(Store, ABlockLargerThanTheArenaEvictsNothing) {
  TestStore store(2);
  store.put(keys_from(1, 2));
  EXPECT_EQ(store.begin(keys_from(3, 1), {.size = 2 * kBlock + 1}).statuses()[0],
            Status::kTooLarge);
  EXPECT_EQ(store.presence(keys_from(1, 3)), "110");
}

TEST(Store, APutGetsTheSpaceThatALeaseGivesBack) {
  TestStore store(2);
  const auto held = keys_from(1, 2);
  store.put(held);
  std::optional<Lease> lease(store.read(kSpace, held));
  EXPECT_EQ(store.begin(keys_from(3, 1)).statuses()[0], Status::kBusy);

  std::future<size_t> waiter = std::async(
      std::launch::async, [&] { return store.put(keys_from(3, 1), {.timeout = Millis(60'000)}); });
  EXPECT_EQ(waiter.wait_for(Millis(10)), std::future_status::timeout);
  lease.reset();
  EXPECT_EQ(waiter.wait_for(Millis(30'000)), std::future_status::ready);
  EXPECT_EQ(waiter.get(), 1U);
}

TEST(Store, TtlCountsFromTheLastUse) {
  TestStore store(4);
  const auto keys = keys_from(1, 1);
  store.put(keys, {.label = {"", "", 100}});
  for (const uint64_t now : {99, 198}) {
    store.now_ms = now;
    EXPECT_EQ(store.presence(keys), "1");
  }
  store.now_ms = 298;
  EXPECT_EQ(store.presence(keys), "0");
  EXPECT_EQ(store.counter("expired_blocks_total"), 1U);
}

TEST(Store, SweepFreesOnlyWhatHasExpired) {
  TestStore store(4);
  store.put(keys_from(1, 2), {.label = {"", "", 100}});
  store.put(keys_from(3, 1));
  store.now_ms = 100;
  store.sweep();
  EXPECT_EQ(store.counter("dram_free_bytes"), 3 * kBlock);
  EXPECT_EQ(store.presence(keys_from(1, 3)), "001");
}

TEST(Store, ALeaseKeepsItsBytesThroughExpiryAndANewPut) {
  TestStore store(3);
  const auto keys = keys_from(1, 1);
  store.put(keys, {.label = {"", "", 100}});
  {
    const Lease lease = store.read(kSpace, keys);
    store.now_ms = 100;
    EXPECT_EQ(store.presence(keys), "0");
    EXPECT_EQ(store.put_others(10), 10U);
    EXPECT_EQ(store.put(keys, {.size = 10}), 1U);
    EXPECT_TRUE(block_holds(lease, 0, 1, kBlock));
  }
  EXPECT_TRUE(block_holds(store.read(kSpace, keys), 0, 1, 10));
  store.expect_no_leak();
}

bool is_in_memory(const Store& store, uint64_t seed) {
  const auto payload = payload_of(seed, kBlock);
  return !std::ranges::search(store.memory(), std::span(payload).first(16)).empty();
}

TEST(Store, APurgeIsNotFinishedWhileALeaseKeepsItsBytes) {
  TestStore store(8);
  store.put(keys_from(1, 2), {.label = {"s", "", 0}});
  std::optional lease(store.read(kSpace, keys_from(1, 1)));
  EXPECT_EQ(store.tier_port().purge({.session = "s"}), 2U);
  EXPECT_FALSE(store.tier_port().finish_erasure(Millis(0)));
  EXPECT_TRUE(block_holds(*lease, 0, 1, kBlock));
  EXPECT_FALSE(is_in_memory(store, 2));
  lease.reset();
  EXPECT_TRUE(store.tier_port().finish_erasure(Millis(60'000)));
  EXPECT_FALSE(is_in_memory(store, 1));
  store.expect_no_leak();
}

TEST(Store, APurgeErasesWhatBlocksLeftBehindAndNothingElse) {
  for (uint64_t seed = 0; seed < 6; ++seed) {
    TestStore store(seed % 2 == 0 ? 32 : 1024);
    Random random(seed);
    std::map<uint64_t, uint32_t> sizes;
    for (uint64_t number = 0; number < 150; ++number) {
      const auto size = sizes[number] = static_cast<uint32_t>(random.between(1, kBlock));
      store.put(keys_from(number, 1), {.size = size, .label = {"", "", random.below(2)}});
      ++store.now_ms;
      if (random.one_in(10)) store.sweep();
    }
    store.sweep();
    store.tier_port().purge({.session = "none"});
    ASSERT_TRUE(store.tier_port().finish_erasure(Millis(60'000)));
    std::vector<std::byte> expected(store.memory().size());
    for (const auto& [number, size] : sizes) {
      const Lease lease = store.read(kSpace, keys_from(number, 1));
      ASSERT_TRUE(lease.statuses()[0] != Status::kOk || block_holds(lease, 0, number, size));
      for (const Bytes piece : lease.all_pieces()) {
        std::ranges::copy(piece, &expected[piece.data() - store.memory().data()]);
      }
    }
    EXPECT_GT(store.counter("get_hit_blocks_total"), 10U);
    EXPECT_EQ(std::memcmp(expected.data(), store.memory().data(), expected.size()), 0) << seed;
    store.expect_no_leak();
  }
}

TEST(Store, GroupsKeepTheFirstPutsLabel) {
  TestStore store(8);
  store.put(keys_from(1, 2), {.label = {"a", "", 0}});
  store.put(keys_from(1, 5), {.size = 10, .label = {"b", "", 0}});
  const auto groups = store.list({}).groups;
  ASSERT_EQ(groups.size(), 2U);
  EXPECT_EQ(groups[0].session, "a");
  EXPECT_EQ(groups[0].totals.bytes, 2 * kBlock);
  EXPECT_EQ(groups[1].totals.blocks, 3U);
}

TEST(Store, ASaltPassesDownAChainWhosePutsOverlap) {
  TestStore store(8);
  Reservation first = store.begin(keys_from(1, 1), {.label = {"", "salt", 0}});
  Reservation second = store.begin(keys_from(2, 1), {.parent = key_of(1)});
  Reservation third = store.begin(keys_from(3, 1), {.parent = key_of(2)});
  for (Reservation* reservation : {&first, &second, &third}) store.commit(*reservation);
  EXPECT_EQ(store.totals({.salt = "salt"}).blocks, 3U);
}

}  // namespace
}  // namespace ctxmem
