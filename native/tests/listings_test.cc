#include "tests/test_store.h"

namespace ctxmem {
namespace {

// A namespace's first letter is its tenant.
constexpr std::array<std::string_view, 3> kListedSpaces{"a1", "a2", "b1"};

// Random puts and purges of single blocks, beside a model of what is stored.
class Listings : public testing::Test {
 protected:
  struct Block {
    std::string space;
    Label label;
    uint32_t size;
  };
  using Sizes = std::map<std::pair<std::string, std::string>, uint64_t>;

  static bool matches(const Block& block, const BlockFilter& filter) {
    return (!filter.session || filter.session == block.label.session) &&
           (!filter.salt || filter.salt == block.label.salt) &&
           (!filter.spaces || filter.spaces->contains(block.space)) &&
           (!filter.tenant || filter.tenant == block.space.substr(0, 1));
  }

  std::string some_session() { return random.one_in(9) ? "" : std::to_string(random.below(60)); }

  BlockFilter some_filter() {
    BlockFilter filter;
    if (random.one_in(3)) filter.session = std::to_string(random.below(60));
    if (random.one_in(3)) filter.salt = std::to_string(random.below(3));
    if (random.one_in(3)) filter.spaces = {{std::string(kListedSpaces[random.below(3)])}};
    if (random.one_in(3)) filter.tenant = std::string(1, "abc"[random.below(3)]);
    return filter;
  }

  void put_one() {
    const Block block{std::string(kListedSpaces[random.below(3)]),
                      {some_session(), std::to_string(random.below(3)), random.below(2) * 1000},
                      static_cast<uint32_t>(random.between(1, 4))};
    store.put(keys_from(++last_key, 1),
              {.size = block.size, .label = block.label, .space = block.space});
    model.push_back(block);
  }

  void expect_listed(const BlockFilter& filter) {
    Sizes expected;
    uint64_t bytes = 0;
    for (const Block& block : model) {
      if (!matches(block, filter)) continue;
      expected[{block.space, block.label.session}] += block.size;
      bytes += block.size;
    }
    Sizes listed;
    for (GroupPosition after;;) {
      const Store::Listing page = store.list(filter, after, 7);
      EXPECT_EQ(page.total, expected.size());
      if (page.groups.empty()) break;
      EXPECT_LE(page.groups.size(), 7U);
      for (const Store::Group& group : page.groups) {
        EXPECT_LE(group.totals.bytes, after.bytes) << "largest first";
        ASSERT_TRUE(listed.insert({{group.space, group.session}, group.totals.bytes}).second);
        after = group.position;
      }
    }
    EXPECT_EQ(listed, expected);
    EXPECT_EQ(store.totals(filter).bytes, bytes);
  }

  Random random{1};
  TestStore store{{.capacity = kMiB, .max_blocks = 10'000, .tenant_of = [](std::string_view space) {
                     return space.substr(0, 1);
                   }}};
  std::vector<Block> model;
  uint64_t last_key = 0;
};

TEST_F(Listings, PagesTotalsAndPurgesAgreeWithAModel) {
  for (int round = 0; round < 60 && !HasFailure(); ++round) {
    for (int i = 0; i < 50; ++i) put_one();
    expect_listed(some_filter());
    if (!random.one_in(3)) continue;
    const BlockFilter purged = some_filter();
    EXPECT_EQ(store.tier_port().purge(purged),
              std::erase_if(model, [&](const Block& block) { return matches(block, purged); }));
    expect_listed({});
  }
}

TEST_F(Listings, ASweepTakesExpiredBlocksOffTheList) {
  for (int i = 0; i < 500; ++i) put_one();
  store.now_ms = 1000;
  store.sweep();
  EXPECT_GT(std::erase_if(model, [](const Block& block) { return block.label.ttl_ms > 0; }), 200U);
  expect_listed({});
}

}  // namespace
}  // namespace ctxmem
