#include "store/store.h"
#include "tests/test_store.h"

namespace ctxmem {
namespace {

// Here a space is just its tenant's name.
constexpr std::array<std::string_view, 3> kTenants{"a", "b", "c"};

Store::Settings settings_for(size_t blocks, size_t max_blocks, Policy policy) {
  return {.capacity = blocks * kBlock,
          .max_blocks = max_blocks,
          .retention = {.policy = policy},
          .pin_quota = blocks * kBlock / 2,
          .tenant_of = [](std::string_view space) { return space; }};
}

// Gives every dirty block a cold copy.
void write_behind(TierPort& port) {
  while (const auto batch = port.take_dirty(kMiB, 1024, Millis(0))) {
    for (Row& row : batch->rows) row.length = row.size;
    port.written(*batch, 1, batch->rows);
  }
}

TEST(Tenants, AccountsMatchTheBlocksAndStayWithinQuotas) {
  for (uint64_t seed = 0; seed < 12 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    TestStore store(settings_for(48, seed % 4 == 0 ? 40 : 1000,
                                 seed % 3 == 0 ? Policy::kLru : Policy::kAdaptive));
    store.allow({{"a", {.quota = 8 * kBlock, .share = 0.2}},
                 {"b", {.quota = 60 * kBlock, .share = 0.4}},
                 {"c", {.share = 0.4, .ttl_ms = 300}}});
    TierPort& port = store.tier_port();
    const bool cold = seed % 2 == 0;
    if (cold) {
      port.add_segment(1, 1, Tier::kFlash);
      port.enable();
      port.set_writable(false);  // so that no put waits for this thread
    }
    for (int step = 0; step < 1500 && !HasFailure(); ++step) {
      const std::string_view tenant = kTenants[random.below(3)];
      const uint64_t first = random.below(100);
      const auto keys = keys_from(first, random.between(1, 6));
      const std::string session = std::to_string(random.below(2));
      store.now_ms += random.below(10);
      store.put(keys, {.chain = !random.one_in(4),
                       .parent = key_of(first - 1),
                       .size = static_cast<uint32_t>(random.between(1, 2 * kBlock)),
                       .label = {session, "", 0},
                       .space = tenant});
      if (random.one_in(3))
        store.presence(tenant, keys_from(random.below(100), 8), Store::Query::kChain);
      if (random.one_in(9))
        store.session_call(session, static_cast<SessionAction>(random.below(6)), 50, tenant);
      if (random.one_in(50)) port.purge({session, {}, {{std::string(tenant)}}});
      if (cold && random.one_in(2)) write_behind(port);
      if (cold && random.one_in(20)) port.trim(8 * kBlock);
      store.sweep();

      std::map<std::string, Store::Counters> seen;
      for (const Store::Group& group : store.list({}).groups) {
        seen[group.space]["blocks"] += group.totals.blocks;
        seen[group.space]["bytes"] += group.totals.bytes;
        seen[group.space]["dram_blocks"] += group.totals.dram_blocks;
      }
      // A block that was dropped while dirty is charged until write-behind lets go of it.
      if (store.counter("pins") > 0) continue;
      for (auto& [name, counters] : store.tenant_counters()) {
        for (const char* figure : {"blocks", "bytes", "dram_blocks"}) {
          ASSERT_EQ(counters[figure], seen[name][figure]) << name << " " << figure;
        }
        ASSERT_TRUE(counters["quota_bytes"] == 0 || counters["bytes"] <= counters["quota_bytes"]);
      }
    }
    EXPECT_GT(store.counter("evicted_blocks_total"), 100U);
  }
}

TEST(Tenants, AFloodOfChainsDoesNotReachAnotherTenantsBlocks) {
  TestStore store(settings_for(64, 1'000'000, Policy::kAdaptive));
  store.allow({{"a", {.share = 0.5}}, {"b", {.share = 0.5}}});
  store.put(keys_from(0, 20), {.space = "a"});
  for (uint64_t chain = 0; chain < Chains::kLeastSlots + 10; ++chain) {
    ASSERT_EQ(store.put(keys_from(chain, 1), {.space = "b"}), 1U);
  }
  EXPECT_EQ(store.lookup("a", keys_from(0, 20)), 20U);
}

TEST(Tenants, LineageIsHeadsFirstAndSplitsWhereAPutWouldHaveTo) {
  TestStore store(64);
  store.put(keys_from(0, 3), {.label = {"first", "", 0}});
  store.put(keys_from(3, 2), {.parent = key_of(2), .label = {"second", "", 0}});
  store.put(keys_from(10, 1), {.parent = key_of(2), .label = {"second", "", 0}});
  store.put(keys_from(20, 2), {.chain = false});
  const std::vector asked{key_of(4), key_of(10), key_of(99), key_of(20), key_of(21)};
  const auto block_runs = store.lineage(kSpace, asked, 1, 100);
  ASSERT_EQ(block_runs.size(), 4U);
  EXPECT_EQ(block_runs[0].keys, keys_from(1, 2));
  EXPECT_EQ(block_runs[0].parent, keys_from(0, 1));
  EXPECT_EQ(block_runs[1].label.session, "second");
  EXPECT_EQ(block_runs[2].parent, keys_from(2, 1));
  EXPECT_FALSE(block_runs[3].chain);
  EXPECT_EQ(block_runs[3].keys, keys_from(20, 2));
}

}  // namespace
}  // namespace ctxmem
