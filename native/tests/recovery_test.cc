#include <gtest/gtest.h>
#include <sys/mman.h>

#include <thread>

#include "tests/test_store.h"

namespace ctxmem {
namespace {

// A store that starts from what the one before it left, as a node does after a kill.
class RecoveryTest : public testing::Test {
 protected:
  Recovery::Report restart(size_t blocks = 64) {
    const uint64_t now_ms = store ? store->now_ms.load() : 1000;
    store.reset();
    store.emplace(Store::Settings{.capacity = blocks * kBlock, .dram_fd = file.get()});
    store->now_ms = now_ms;
    return store->recovery().restore(0, {});
  }

  size_t count_whole(Keys keys) {
    const Lease lease = store->read(kSpace, keys);
    size_t whole = 0;
    for (size_t i = 0; i < lease.count(); ++i) {
      if (lease.statuses()[i] != Status::kOk) continue;
      EXPECT_TRUE(block_holds(lease, i, number_of(keys[i]), lease.sizes()[i]));
      ++whole;
    }
    return whole;
  }

  Fd file{memfd_create("test", MFD_CLOEXEC)};
  std::optional<TestStore> store;
};

TEST_F(RecoveryTest, ForgetsAPutThatWasNotCommitted) {
  restart();
  store->put(keys_from(1, 4));
  const std::vector<Key> open = keys_from(10, 4);
  const Reservation reservation = store->begin(open);
  for (size_t i = 0; i < open.size(); ++i) write_block(reservation, i, number_of(open[i]));
  // This is what a kill would leave, since the first store does nothing more.
  TestStore next(Store::Settings{.capacity = 64 * kBlock, .dram_fd = file.get()});
  next.now_ms = 1000;
  EXPECT_EQ(next.recovery().restore(0, {}).kept, 4U);
  EXPECT_EQ(next.presence(open), "0000");
  EXPECT_EQ(next.counter("dram_free_bytes"), 60 * kBlock);
}

TEST_F(RecoveryTest, ZeroesAPurgedBlockThatAGetStillHeld) {
  restart();
  const std::vector<Key> keys = keys_from(1, 4);
  store->put(keys, {.label = {"doomed", "", 0}});
  {
    const Lease lease = store->read(kSpace, keys);
    EXPECT_EQ(store->tier_port().purge({.session = "doomed"}), 4U);
    // The copy stands for the file at the moment of a kill.
    std::vector<char> bytes(lseek(file.get(), 0, SEEK_END));
    ASSERT_EQ(pread(file.get(), bytes.data(), bytes.size(), 0), std::ssize(bytes));
    file = Fd(memfd_create("copy", MFD_CLOEXEC));
    ASSERT_EQ(write(file.get(), bytes.data(), bytes.size()), std::ssize(bytes));
  }
  const Recovery::Report report = restart();
  EXPECT_EQ(report.kept + report.damaged_records, 0U);
  EXPECT_EQ(std::ranges::count(store->memory(), std::byte{0}), std::ssize(store->memory()));
}

TEST_F(RecoveryTest, ChecksABlockBeforeAGetOrADuplicateReliesOnIt) {
  restart();
  const std::vector<Key> keys = keys_from(1, 3);
  store->put(keys, {.chain = false});
  {
    const Lease lease = store->read(kSpace, keys);
    for (const size_t i : {0, 1}) lease.pieces(i).back().back() ^= std::byte{1};
  }
  EXPECT_EQ(restart().kept, 3U);
  EXPECT_EQ(store->put(std::span(keys).first(1)), 1U);
  EXPECT_EQ(count_whole(keys), 2U);
  EXPECT_EQ(store->presence(keys), "101");
  EXPECT_EQ(store->recovery().failures().damaged, 2U);
  store->expect_no_leak();
}

TEST_F(RecoveryTest, KeepsTheTimeOfUseOfTheLastCheckpoint) {
  restart();
  const std::vector<Key> keys = keys_from(1, 2);
  store->put(keys, {.chain = false, .label = {"", "", 100}});
  store->now_ms += 90;
  EXPECT_EQ(count_whole(std::span(keys).first(1)), 1U);
  store->recovery().checkpoint(false);
  store->now_ms += 90;
  EXPECT_EQ(restart().dropped, 1U);
  EXPECT_EQ(store->presence(keys), "10");
}

TEST_F(RecoveryTest, KeepsWhatThePolicyHasLearnt) {
  restart();
  const std::string untaught = store->policy_snapshot();
  for (uint64_t turn = 0; turn < 200; ++turn) {
    const std::vector<Key> keys = keys_from(1 + 1000 * (turn % 4), 2 + turn / 4);
    store->lookup(kSpace, keys);
    store->put(keys, {.size = 64});
    store->now_ms += 5000;
  }
  const std::string learnt = store->policy_snapshot();
  ASSERT_TRUE(learnt != untaught);
  store->recovery().checkpoint(false);
  restart();
  EXPECT_TRUE(store->policy_snapshot() == learnt);
}

TEST_F(RecoveryTest, KeepsExactlyWhatWasStoredOverManyRestarts) {
  Random random(1);
  const std::vector<Key> all = keys_from(1, 200);
  restart();
  for (int round = 0; round < 60; ++round) {
    for (int step = 0; step < 30; ++step) {
      const Keys keys = std::span(all).subspan(random.below(190), random.between(1, 10));
      const std::string session = "s" + std::to_string(random.below(6));
      if (random.one_in(12)) store->tier_port().purge({.session = session});
      // The parents are arbitrary, so they include missing blocks and cycles.
      store->put(keys, {.parent = all[random.below(all.size())],
                        .size = static_cast<uint32_t>(random.between(1, 3 * kBlock)),
                        .label = {session, "", random.below(2) * 200}});
      store->now_ms += random.below(10);
    }
    store->recovery().checkpoint(true);
    const std::vector<Status> before = store->peek(kSpace, all);
    EXPECT_EQ(restart().damaged_records, 0U);
    ASSERT_EQ(store->peek(kSpace, all), before);
    if (random.one_in(2)) {
      EXPECT_EQ(count_whole(all), static_cast<size_t>(std::ranges::count(before, Status::kOk)));
    }
  }
  store->expect_no_leak();
}

// A node whose cold tier is loaded after its DRAM file.
class LateTierTest : public RecoveryTest {
 protected:
  void start() {
    store.reset();
    store.emplace(Store::Settings{.capacity = 64 * kBlock, .dram_fd = file.get()});
    store->now_ms = 1000;
    port().enable();
    store->recovery().restore(0, {});
    for (const SegmentId segment : {1, 2, 3}) port().add_segment(segment, segment, Tier::kFlash);
  }

  TierPort& port() { return store->tier_port(); }

  // Writes what is queued to the first segment, and keeps its manifest.
  void write() {
    const auto batch = port().take_dirty(kGiB, 1000, {});
    for (Row& row : batch->rows) row.length = row.size;
    port().written(*batch, 1, batch->rows);
    origins = batch->origins;
    rows = batch->rows;
  }

  // Such as "102": the segment of each block's cold copy.
  std::string segments_of(Keys keys) {
    std::string text;
    for (const auto& place : port().locate(keys)) text += std::to_string(place.segment);
    return text;
  }

  uint64_t queued_by_recovery() {
    while (store->recovery().advance(true) != Recovery::Progress::kDone) {
    }
    return port().counters().at("dirty_bytes") / kBlock;
  }

  std::vector<Origin> origins;
  std::vector<Row> rows;
};

TEST_F(LateTierTest, ARestoredBlockTakesItsNewestRowAndIsNotWrittenAgain) {
  const std::vector<Key> keys = keys_from(1, 3);
  start();
  store->put(keys);
  write();
  // The first start ends before its tier has been loaded.
  start();
  store->recovery().checkpoint(true);
  start();
  EXPECT_EQ(segments_of(keys), "000");
  {
    const Lease lease = store->read(kSpace, keys);
    for (const SegmentId segment : {2, 3, 1}) port().adopt(segment, {origins, rows});
  }
  EXPECT_EQ(segments_of(keys), "333");
  EXPECT_EQ(queued_by_recovery(), 0U);
  EXPECT_EQ(count_whole(keys), 3U);
  EXPECT_EQ(store->counter("pins"), 0U);
}

TEST_F(LateTierTest, NoOtherResidentBlockTakesARow) {
  const std::vector<Key> keys = keys_from(1, 5);
  start();
  store->put(Keys(keys).first(3), {.chain = false});
  write();
  store->put(Keys(keys).subspan(3, 1));
  start();
  store->put(Keys(keys).last(1));
  rows[1].size = kBlock / 2;
  origins.push_back({origins[0].space, {"another", "", 0}});
  rows[2].origin = 1;
  for (const size_t i : {3, 4}) rows.emplace_back(rows[0]).key = keys[i];
  port().adopt(1, {origins, rows});
  EXPECT_EQ(segments_of(keys), "10000");
  EXPECT_EQ(queued_by_recovery(), 4U);
  EXPECT_EQ(count_whole(keys), 5U);
}

TEST_F(RecoveryTest, VerifiesBesideGetsAndCheckpoints) {
  restart(4096);
  const std::vector<Key> keys = keys_from(1, 2048);
  store->put(keys);
  restart(4096);
  const std::jthread background([&] {
    while (store->recovery().advance(true) != Recovery::Progress::kDone) {
    }
    store->recovery().checkpoint(true);
  });
  const std::jthread reader([&] { EXPECT_EQ(count_whole(keys), keys.size()); });
  EXPECT_EQ(store->put_others(1024), 1024U);
  EXPECT_EQ(count_whole(keys), keys.size());
}

}  // namespace
}  // namespace ctxmem
