#include "store/store.h"

#include <future>

#include "tests/test_store.h"

namespace ctxmem {
namespace {

constexpr SegmentId kSegment = 1;
constexpr Millis kLong{60'000};

// A tier that keeps nothing: a block's bytes follow from its key.
class TierPortTest : public testing::Test {
 protected:
  TierPortTest() {
    port.enable();
    port.add_segment(kSegment, 1, Tier::kFlash);
  }

  size_t write_all() {
    size_t written = 0;
    while (const auto batch = port.take_dirty(kGiB, 1000, Millis(0))) {
      for (Row& row : batch->rows) {
        row.offset = std::exchange(end_, end_ + row.size);
        row.length = row.size;
      }
      written += batch->rows.size();
      port.written(*batch, kSegment, batch->rows);
    }
    return written;
  }

  // Stores blocks, and pushes them out of DRAM.
  void put_cold(Keys keys, const PutOptions& options = {}) {
    store.put(keys, options);
    write_all();
    for (int round = 0; round < 4; ++round) {
      store.put_others(kBlocks / 2);
      write_all();
    }
  }

  void load(TierPort::Outcome outcome) {
    const auto batch = port.take_loads(Tier::kFlash, kGiB, 1000);
    for (size_t i = 0; i < batch->rows.size(); ++i) {
      const auto payload = payload_of(number_of(batch->rows[i].key), batch->rows[i].size);
      const std::byte* from = payload.data();
      for (size_t piece = batch->first_piece[i]; piece < batch->first_piece[i + 1]; ++piece) {
        const Bytes to = batch->pieces[piece];
        std::memcpy(to.data(), std::exchange(from, from + to.size()), to.size());
      }
    }
    port.loaded(*batch, std::vector(batch->rows.size(), outcome));
  }

  Lease read_while_loading(Keys keys, TierPort::Outcome outcome) {
    const auto tier = std::async(std::launch::async, [&] { load(outcome); });
    return store.read(kSpace, keys, kLong);
  }

  static constexpr size_t kBlocks = 16;
  TestStore store{kBlocks};
  TierPort& port = store.tier_port();

 private:
  uint32_t end_ = 0;
};

TEST_F(TierPortTest, AColdBlockIsLoadedAndNotWrittenAgain) {
  const auto keys = keys_from(1, 1);
  put_cold(keys);
  EXPECT_TRUE(block_holds(read_while_loading(keys, TierPort::Outcome::kFilled), 0, 1, kBlock));
  EXPECT_EQ(store.counter("get_cold_blocks_total"), 1U);
  EXPECT_EQ(write_all(), 0U);
  EXPECT_EQ(store.counter("pins"), 0U);
}

TEST_F(TierPortTest, AFailedLoadKeepsTheColdCopyAndADamagedOneDoesNot) {
  const auto keys = keys_from(1, 1);
  put_cold(keys);
  EXPECT_EQ(read_while_loading(keys, TierPort::Outcome::kFailed).statuses()[0],
            Status::kUnreadable);
  EXPECT_EQ(store.peek(kSpace, keys)[0], Status::kOk);  // exists() would start the next load
  EXPECT_EQ(read_while_loading(keys, TierPort::Outcome::kDamaged).statuses()[0],
            Status::kUnreadable);
  EXPECT_EQ(store.presence(keys), "0");
  EXPECT_EQ(store.counter("pins"), 0U);
}

TEST_F(TierPortTest, ALookupPrefetchesHeadsFirstAndADemandGoesAhead) {
  const auto chain = keys_from(1, 2);
  const auto urgent = keys_from(100, 1);
  put_cold(chain);
  put_cold(urgent);
  EXPECT_EQ(store.lookup(kSpace, chain), 2U);
  EXPECT_EQ(store.read(kSpace, urgent).statuses()[0], Status::kBusy);
  for (const uint64_t expected : {100, 1, 2}) {
    EXPECT_EQ(number_of(port.take_loads(Tier::kFlash, kGiB, 1)->rows.at(0).key), expected);
  }
  EXPECT_EQ(store.counter("pins"), 0U);
}

TEST_F(TierPortTest, AFlushWaitsForTheWriteAndTheSync) {
  store.put(keys_from(1, 2));
  const uint64_t ticket = port.last_ticket();
  EXPECT_EQ(store.flush(ticket, {}).state, FlushState::kProgressing);
  EXPECT_EQ(port.take_sync({}), 0U);
  write_all();
  EXPECT_EQ(store.flush(ticket, {}).state, FlushState::kProgressing);
  port.synced(port.take_sync({}));
  EXPECT_EQ(store.flush(ticket, {}).state, FlushState::kSynced);
  EXPECT_EQ(store.flush(ticket, {}).losses, 0U);
}

TEST_F(TierPortTest, AWriterGetsNoMoreBlocksOnceAPurgeHasBegun) {
  const uint64_t purges = port.purges();
  const auto take_more = [&](uint64_t first_key, uint64_t count) {
    store.put(keys_from(first_key, 2));
    store.flush(port.last_ticket(), {});  // this makes them due
    if (const uint64_t ticket = port.take_sync({})) port.synced(ticket);
    return port.take_more_dirty(kGiB, 1000, count) != nullptr;
  };
  EXPECT_TRUE(take_more(1, purges));
  port.purge({.salt = "other"});
  EXPECT_FALSE(take_more(3, purges));
  EXPECT_TRUE(take_more(5, port.purges()));
}

TEST_F(TierPortTest, ALaterCopyReplacesAnEarlierOneThatHasBeenRead) {
  const auto keys = keys_from(1, 1);
  put_cold(keys);
  EXPECT_EQ(read_while_loading(keys, TierPort::Outcome::kFilled).statuses()[0], Status::kOk);
  port.add_segment(kSegment + 1, 2, Tier::kFlash);
  const std::vector origins{Origin{std::string(kSpace), {}}};
  std::vector rows{Row{.key = keys[0], .length = 64, .size = 64}};
  port.adopt(kSegment + 1, {origins, rows});
  const auto found = port.locate(keys);
  ASSERT_EQ(found.size(), 1U);
  EXPECT_EQ(found[0].segment, kSegment + 1);
  EXPECT_FALSE(found[0].in_dram);
}

TEST_F(TierPortTest, ABatchThatIsDroppedCountsAsLostAndLeavesNoPin) {
  store.put(keys_from(1, 3));
  EXPECT_EQ(port.take_dirty(kGiB, 1000, {})->rows.size(), 3U);
  EXPECT_EQ(port.counters().at("unwritten_blocks_total"), 3U);
  EXPECT_EQ(store.counter("pins"), 0U);
}

TEST_F(TierPortTest, PutsGoOnWhileNoTierCanBeWritten) {
  port.set_writable(false);
  EXPECT_EQ(store.put_others(4 * kBlocks), 4 * kBlocks);
  EXPECT_GT(port.counters().at("unwritten_blocks_total"), 0U);
}

TEST_F(TierPortTest, ALargeBlockGetsInWheneverASmallOneWould) {
  ASSERT_EQ(store.put_others(kBlocks / 2 - 1), kBlocks / 2 - 1);
  EXPECT_EQ(store.begin(keys_from(1, 2), {.size = 4 * kBlock}).count(), 1U);
  EXPECT_EQ(store.begin(keys_from(1, 2)).count(), 1U);
}

TEST_F(TierPortTest, BlocksOfAnOfflineSegmentMissUntilItReturns) {
  const auto keys = keys_from(1, 2);
  put_cold(keys);
  port.set_online(std::array{kSegment}, false);
  EXPECT_EQ(store.presence(keys), "00");
  port.set_online(std::array{kSegment}, true);
  EXPECT_EQ(store.presence(keys), "11");
}

TEST_F(TierPortTest, TrimTakesAChainsTailFirst) {
  const auto keys = keys_from(1, 4);
  put_cold(keys);
  EXPECT_EQ(port.trim(2 * kBlock), 2U);
  EXPECT_EQ(store.presence(keys), "1100");
}

TEST_F(TierPortTest, APurgeDuringALoadIsAMiss) {
  const auto keys = keys_from(1, 1);
  put_cold(keys, {.label = {.session = "s", .salt = {}}});
  EXPECT_EQ(store.read(kSpace, keys).statuses()[0], Status::kBusy);
  const auto batch = port.take_loads(Tier::kFlash, kGiB, 1);
  EXPECT_EQ(port.purge({.session = "s", .salt = {}, .spaces = {{std::string(kSpace)}}}), 1U);
  port.loaded(*batch, std::array{TierPort::Outcome::kFilled});
  EXPECT_EQ(store.presence(keys), "0");
  EXPECT_EQ(store.counter("pins"), 0U);
}

TEST_F(TierPortTest, BlocksAreCountedUnderTheTierThatTheirSegmentHasMovedTo) {
  const auto keys = keys_from(1, 2);
  store.put(keys, {.label = {"s", "", 0}});
  const auto batch = port.take_dirty(kGiB, 1000, Millis(0));
  for (Row& row : batch->rows) row.length = 10;
  port.written(*batch, kSegment, batch->rows);
  port.move_segment(kSegment, Tier::kObject, {batch->origins, batch->rows});
  EXPECT_EQ(store.totals({.session = "s"}).cold_blocks, (std::array<uint32_t, kTiers>{0, 2, 0}));
  EXPECT_EQ(store.tier_usage("").at("object_bytes"), 2 * kBlock);
  EXPECT_EQ(port.counters().at("flash_blocks"), 0U);
  EXPECT_EQ(port.counters().at("object_stored_bytes"), 20U);
}

// Requests are longer than one step of the lock, so that every call is overtaken half way.
TEST(TierPort, HoldsWhileEveryKindOfCallRunsAtOnce) {
  constexpr size_t kLongest = 3 * StoreLock::kStep;
  constexpr uint32_t kSize = 64;
  TestStore store(Store::Settings{.capacity = 4 * kLongest * kSize,
                                  .max_blocks = 12 * kLongest,
                                  .pin_quota = kLongest * kSize,
                                  .ghost_entries = 1024});
  TierPort& port = store.tier_port();
  port.enable();
  port.add_segment(kSegment, 1, Tier::kFlash);
  std::thread writer([&] {
    while (const auto batch = port.take_dirty(kGiB, 100, kLong)) {
      for (Row& row : batch->rows) row.length = row.size;
      port.written(*batch, kSegment, batch->rows);
    }
  });
  std::thread reader([&] {
    while (const auto batch = port.take_loads(Tier::kFlash, kGiB, 100)) {
      for (size_t i = 0; i < batch->rows.size(); ++i) {
        std::ranges::copy(payload_of(number_of(batch->rows[i].key), kSize),
                          batch->pieces[i].begin());
      }
      port.loaded(*batch, std::vector(batch->rows.size(), TierPort::Outcome::kFilled));
    }
  });
  const auto work = [&](uint64_t seed) {
    Random random(seed);
    for (int step = 0; step < 60; ++step) {
      const uint64_t conversation = random.below(10);
      const std::string session = std::to_string(conversation);
      const auto keys = keys_from(conversation * 1000, random.between(1, kLongest));
      store.lookup(kSpace, keys);
      store.put(
          keys,
          {.size = kSize, .label = {session, "", conversation % 2 * 40}, .timeout = Millis(1)});
      {
        const Lease lease = store.read(kSpace, keys, Millis(10));
        if (random.one_in(5)) port.purge({.session = std::to_string(random.below(10))});
        for (size_t i = 0; i < lease.count(); ++i) {
          ASSERT_TRUE(lease.statuses()[i] != Status::kOk ||
                      block_holds(lease, i, number_of(keys[i]), kSize));
        }
      }
      ++store.now_ms;
      store.session_call(session, static_cast<SessionAction>(random.below(6)), 5);
      if (random.one_in(5)) store.sweep();
      if (random.one_in(5)) port.trim(UINT64_MAX, kLongest);
      if (random.one_in(5)) store.list({});
      if (random.one_in(20)) store.policy_snapshot();
    }
  };
  std::array clients{std::thread(work, 0), std::thread(work, 1), std::thread(work, 2)};
  for (std::thread& client : clients) client.join();
  port.close();
  writer.join();
  reader.join();
  EXPECT_GT(store.counter("get_hit_blocks_total"), 1000U);
  EXPECT_GT(store.counter("get_cold_blocks_total") + store.counter("evicted_blocks_total"), 0U);
  port.purge({});
  EXPECT_EQ(store.counter("blocks"), 0U);
  EXPECT_EQ(store.list({}).total, 0U);
  // Closing leaves the loads that were queued, and nothing else, pinned.
  EXPECT_EQ(store.counter("pins") * kSize, port.counters().at("loading_bytes"));
}

}  // namespace
}  // namespace ctxmem
