#include "tests/test_store.h"

namespace ctxmem {
namespace {

constexpr size_t kLength = 10;

Store::Settings settings_of(size_t blocks, Policy policy = Policy::kAdaptive) {
  return {.capacity = blocks * kBlock,
          .retention = {policy, [](std::string_view space) { return space == "recurrent"; }}};
}

std::vector<Key> conversation(uint64_t number) { return keys_from(number * 1000, kLength); }

// One request, as an engine makes it. Returns how many blocks hit.
size_t serve(TestStore& store, Keys keys, PutOptions options = {}) {
  const size_t found = store.lookup(options.space, keys);
  store.read(options.space, keys.first(found));
  if (found > 0) options.parent = keys[found - 1];
  store.put(keys.subspan(found), options);
  return found;
}

size_t stored(TestStore& store, Keys keys, std::string_view space = kSpace) {
  return std::ranges::count(store.peek(space, keys), Status::kOk);
}

TEST(ReturnModel, AnAgeFallsInTheBinWhoseEdgesSurroundIt) {
  for (uint32_t bin = 0; bin < ReturnModel::kBins; ++bin) {
    const uint64_t youngest = ReturnModel::age_of(bin);
    const uint64_t oldest = ReturnModel::age_of(bin + 1) - 1;
    for (const uint64_t age : {youngest, (youngest + oldest) / 2, oldest}) {
      EXPECT_EQ(ReturnModel::bin_of(age), bin) << age;
    }
  }
  EXPECT_EQ(ReturnModel::bin_of(UINT64_MAX), ReturnModel::kBins - 1);
}

// Twenty conversations take turns in room for ten. Returns the hit rate after the warm-up.
double cycle(TestStore& store, uint64_t step_ms) {
  size_t hits = 0;
  for (uint64_t turn = 0; turn < 1000; ++turn) {
    store.now_ms += step_ms;
    const size_t found = serve(store, conversation(turn % 20));
    if (turn >= 500) hits += found;
  }
  return static_cast<double>(hits) / (500 * kLength);
}

TEST(Retention, KeepsPartOfALoopOnWhichLruThrashes) {
  TestStore lru(settings_of(10 * kLength, Policy::kLru));
  EXPECT_EQ(cycle(lru, 1000), 0);
  for (const uint64_t step_ms : {20, 1000, 60'000}) {
    TestStore adaptive(settings_of(10 * kLength));
    EXPECT_GT(cycle(adaptive, step_ms), 0.4) << step_ms;  // the optimum is 0.5
    adaptive.expect_no_leak();
  }
}

TEST(Retention, DeclinesNoPutOfAToolThatLoops) {
  TestStore store(settings_of(10 * kLength));
  cycle(store, 1);
  EXPECT_EQ(store.counter("put_refused_blocks_total.declined"), 0U);
}

TEST(Retention, DeclinesNoPutThatComesWithoutALookup) {
  TestStore store(settings_of(10 * kLength));
  cycle(store, 1000);
  EXPECT_GT(store.counter("put_refused_blocks_total.declined"), 0U);
  for (uint64_t number = 100; number < 130; ++number) {
    EXPECT_EQ(store.put(conversation(number)), kLength);
  }
}

TEST(Retention, IsLruUntilItHasLearnt) {
  for (uint64_t seed = 0; seed < 50; ++seed) {
    TestStore lru(settings_of(35, Policy::kLru));
    TestStore adaptive(settings_of(35));
    Random random(seed);
    for (int step = 0; step < 60; ++step) {
      const uint64_t pause = random.one_in(2) ? 0 : random.below(5000);
      const auto keys = conversation(random.below(8));
      const bool only_asks = random.one_in(2);
      for (TestStore* store : {&lru, &adaptive}) {
        store->now_ms += pause + 1;
        only_asks ? store->lookup(kSpace, keys) : serve(*store, keys);
      }
      for (uint64_t number = 0; number < 8; ++number) {
        ASSERT_EQ(stored(adaptive, conversation(number)), stored(lru, conversation(number)));
      }
    }
  }
}

TEST(Retention, AFloodOfOneOffPromptsSparesTheConversationsThatReturn) {
  TestStore store(settings_of(10 * kLength));
  size_t hits = 0;
  for (uint64_t turn = 0, stranger = 100; turn < 400; ++turn) {
    for (int i = 0; i < 3; ++i) {
      store.now_ms += 250;
      serve(store, conversation(stranger++));
    }
    const size_t found = serve(store, conversation(turn % 5));
    if (turn >= 300) hits += found;
  }
  EXPECT_GE(hits, 95 * kLength);
}

TEST(Retention, ASharedPrefixOutlivesTheConversationsOnIt) {
  TestStore store(settings_of(5 * kLength));
  for (uint64_t number = 1; number < 300; ++number) {
    store.now_ms += 1000;
    std::vector<Key> keys = conversation(0);
    std::ranges::copy(conversation(number), std::back_inserter(keys));
    ASSERT_EQ(serve(store, keys), number > 1 ? kLength : 0);
  }
}

TEST(Retention, RecurrentStateOutlastsOtherBlocksOfItsAge) {
  TestStore store(settings_of(2 * kLength));
  store.now_ms = 1000;
  store.put(conversation(1), {.space = "recurrent"});
  store.put(conversation(2));
  store.now_ms += 1000;
  store.put(conversation(3));
  EXPECT_EQ(stored(store, conversation(1), "recurrent"), kLength);
  EXPECT_EQ(stored(store, conversation(2)), 0U);
}

// Each session pauses for 2 s after a tool call and for 200 s after an answer, at random.
size_t hits_with_pauses(bool hinted) {
  TestStore store(settings_of(4 * kLength));
  Random random(1);
  std::set<std::pair<uint64_t, uint64_t>> due;
  for (uint64_t number = 0; number < 200; ++number) due.emplace(1000 * number + 1, number);
  size_t hits = 0;
  for (int turn = 0; turn < 5000; ++turn) {
    const auto [at_ms, number] = due.extract(due.begin()).value();
    const std::string session = std::to_string(number);
    store.now_ms = at_ms;
    hits += serve(store, conversation(number), {.label = {session, "", 0}});
    const bool tool = random.one_in(2);
    if (hinted)
      store.session_call(session, tool ? SessionAction::kToolCall : SessionAction::kPerson);
    due.emplace(at_ms + (tool ? 2000 : 200'000) + random.below(1000), number);
  }
  return hits;
}

TEST(Retention, LearnsWhatHintsMean) {
  EXPECT_GT(hits_with_pauses(true), hits_with_pauses(false) * 11 / 10);
}

TEST(Retention, WhatItHasLearntCarriesOverToAnotherStore) {
  TestStore first(settings_of(10 * kLength));
  cycle(first, 1000);
  const std::string snapshot = first.policy_snapshot();
  const auto early_hits = [](std::string_view restored) {
    TestStore store(settings_of(10 * kLength));
    store.restore_policy(restored);
    size_t hits = 0;
    for (uint64_t turn = 0; turn < 60; ++turn) {
      store.now_ms += 1000;
      hits += serve(store, conversation(turn % 20));
    }
    return hits;
  };
  EXPECT_GT(early_hits(snapshot), 10 * kLength);
  // Without a sound snapshot the order is LRU, which gets no hit from this loop.
  EXPECT_EQ(early_hits(snapshot.substr(1)), 0U);
  EXPECT_EQ(early_hits(snapshot.substr(0, 40) + "\xff\xff\xff\xff" + snapshot.substr(44)), 0U);
}

TEST(Retention, RemembersMoreChainsWhenTheIndexHoldsTheirBlocks) {
  constexpr size_t kChains = Chains::kLeastSlots + 1000;
  TestStore store(Store::Settings{.capacity = 3 * kChains * Arena::kGranule});
  for (uint64_t number = 0; number < kChains; ++number) {
    Reservation reservation = store.begin(keys_from(3 * number, 3), {.size = Arena::kGranule});
    store.commit(reservation);
  }
  EXPECT_EQ(store.counter("chains"), kChains);
}

TEST(Retention, RemembersABoundedNumberOfChains) {
  TestStore store(settings_of(8));
  for (uint64_t number = 0; number < Chains::kLeastSlots + 1000; ++number) {
    ++store.now_ms;
    ASSERT_EQ(store.put(keys_from(number, 1)), 1U);
  }
  EXPECT_EQ(store.counter("chains"), Chains::kLeastSlots - kFirstChainSlot);
  store.expect_no_leak();
}

}  // namespace
}  // namespace ctxmem
