#include "policy/ghost_cache.h"
#include "tests/test_store.h"
#include "wire/namespace.h"

namespace ctxmem {
namespace {

Store::Settings remembering(size_t blocks) {
  return {
      .capacity = blocks * kBlock, .retention = {.policy = Policy::kLru}, .ghost_entries = 4096};
}

uint64_t missed(TestStore& store, const std::string& reason) {
  return store.counter("lookup_missed_blocks_total." + reason);
}

TEST(LookupOutcomes, ALookupTellsEvictedBlocksFromNewOnes) {
  TestStore store(remembering(600));
  const auto keys = keys_from(0, 1000);
  store.put(Keys(keys).first(600));
  store.put_others(500);
  EXPECT_EQ(store.lookup(kSpace, keys), 100U);
  EXPECT_EQ(store.counter("lookup_hit_blocks_total.dram"), 100U);
  EXPECT_EQ(missed(store, "evicted"), 500U);
  EXPECT_EQ(missed(store, "never_stored"), 400U);
  EXPECT_EQ(store.counter("lookup_blocks_total"), 1000U);

  store.lookup("another space", keys);
  EXPECT_EQ(missed(store, "never_stored"), 1400U);
}

TEST(LookupOutcomes, ABlockBehindAMissSharesItsCauseOnlyInAPrefix) {
  TestStore store(remembering(8));
  const auto keys = keys_from(0, 3);
  store.put(Keys(keys).first(1), {.label = {.session = {}, .salt = {}, .ttl_ms = 5}});
  store.put(Keys(keys).subspan(1));
  store.now_ms = 5;
  EXPECT_EQ(store.lookup(kSpace, keys), 0U);
  EXPECT_EQ(missed(store, "expired"), 3U);
  EXPECT_EQ(store.presence(keys), "011");
  EXPECT_EQ(missed(store, "expired"), 4U);
}

TEST(LookupOutcomes, ASeekIsNotCountedAndGoesPastAnyGap) {
  TestStore store(remembering(8));
  const auto keys = keys_from(0, 1000);
  store.put(Keys(keys).last(1));
  EXPECT_EQ(store.presence(kSpace, keys, Store::Query::kChain).back(), LookupOutcome::kDram);
  EXPECT_EQ(store.counter("lookup_blocks_total"), 0U);
}

TEST(GhostCache, KeepTheLatestCauseAndForgetTheOldestBlocks) {
  GhostCache ghosts(1024);
  const uint64_t stamp = ghosts.stamp_of(kSpace);
  for (uint64_t i = 0; i < 100'000; ++i) {
    ghosts.note(stamp, key_of(i), LookupOutcome::kEvicted);
    ghosts.note(stamp, key_of(i), LookupOutcome::kPurged);
  }
  for (uint64_t i = 0; i < 16; ++i) {
    EXPECT_EQ(ghosts.recall(stamp, key_of(i)), LookupOutcome::kNeverStored);
    EXPECT_EQ(ghosts.recall(stamp, key_of(99'999 - i)), LookupOutcome::kPurged);
  }
}

TEST(Found, DoesNotFitWithAnUnknownOutcomeOrAKeyThatWasNotAsked) {
  const std::vector outcomes(2, LookupOutcome::kNeverStored);
  EXPECT_TRUE((Found{outcomes, 1}.fits(2)));
  EXPECT_FALSE((Found{outcomes, 2}.fits(2)));
  EXPECT_FALSE(Found{outcomes}.fits(3));
  EXPECT_FALSE(Found{{LookupOutcome{200}}}.fits(1));
}

TEST(Namespaces, OnlyTheFirstRankOfFullAttentionCountsTokens) {
  const auto tokens = [](const std::string& shard, const std::string& group) {
    return wire::Namespace{1, 64, "m", "d", "l", shard, group}.tokens_saved();
  };
  EXPECT_EQ(tokens("", ""), 64U);
  EXPECT_EQ(tokens("0/16", "kv"), 64U);
  EXPECT_EQ(tokens("tp=0/8,pp=0/2,dcp=0/2x16", "full/a1"), 64U);
  EXPECT_EQ(tokens("heads=0-13/28", "layers=0-15/ab"), 64U);
  EXPECT_EQ(tokens("heads=4-7/8", "layers=0-15/ab"), 0U);
  EXPECT_EQ(tokens("heads=0-3/8", "layers=16-31/ab"), 0U);
  EXPECT_EQ(tokens("tp-0/4", "kv"), 64U);
  EXPECT_EQ(tokens("tp-1/4", "kv"), 0U);
  EXPECT_EQ(tokens("10/16", "kv"), 0U);
  EXPECT_EQ(tokens("tp=0/8,pp=1/2", "full/a1"), 0U);
  EXPECT_EQ(tokens("tp=0/8", "recurrent/a1"), 0U);
}

}  // namespace
}  // namespace ctxmem
