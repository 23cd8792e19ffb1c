#include <gtest/gtest.h>

#include <random>

#include "routing/location_cache.h"
#include "routing/search.h"
#include "simulate/cluster_simulator.h"
#include "tests/test_store.h"

namespace ctxmem {
namespace {

// Conversations on one root, which grow by turns in a simulated cluster.
class Conversations {
 public:
  Conversations(const ClusterSimulator::Settings& settings, size_t count, size_t root)
      : cluster(settings), chains(count, fresh(root)) {}

  std::vector<Key> fresh(size_t count) {
    return keys_from(std::exchange(next_, next_ + count), count);
  }
  // Every third turn or so replaces the last block of the one before.
  ClusterSimulator::Outcome turn(size_t chain, size_t most_blocks, bool may_edit = true) {
    if (may_edit && random_() % 3 == 0) chains[chain].pop_back();
    std::ranges::copy(fresh(4 + random_() % most_blocks), std::back_inserter(chains[chain]));
    return ask(chain);
  }
  ClusterSimulator::Outcome ask(size_t chain) {
    return cluster.play(now_ms_ += 100, chains[chain]);
  }
  void start(size_t most_blocks) {
    for (size_t chain = 0; chain < chains.size(); ++chain) {
      std::ranges::copy(fresh(4), std::back_inserter(chains[chain]));
      turn(chain, most_blocks, false);
    }
  }

 private:
  uint64_t next_ = 0;
  uint64_t now_ms_ = 0;
  std::mt19937 random_{1};

 public:
  ClusterSimulator cluster;
  std::vector<std::vector<Key>> chains;
};

// Lets a test change the nodes between a search's probe and its next step.
class PausingCluster final : public Cluster {
 public:
  PausingCluster(Cluster& nodes, std::function<void()> after_probe)
      : nodes_(nodes), after_probe_(std::move(after_probe)) {
    members = nodes.members;
  }

  Holders resolve(size_t /*node*/, std::vector<Mark> /*marks*/,
                  std::vector<uint16_t> /*tips*/) override {
    return {};
  }
  void advertise(size_t /*node*/, std::vector<Mark> /*marks*/,
                 std::vector<NodeTag> /*nodes*/) override {}
  std::vector<std::optional<Found>> find(Nodes nodes, Keys keys, Intent intent) override {
    return nodes_.find(nodes, keys, intent);
  }
  std::vector<std::optional<PlacementInfo>> probe(Nodes nodes, Keys keys) override {
    auto replies = nodes_.probe(nodes, keys);
    after_probe_();
    return replies;
  }

 private:
  Cluster& nodes_;
  std::function<void()> after_probe_;
};

TEST(Marks, ALookupSamplesANearTipOfAnyShorterLength) {
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    const size_t before = 1 + random() % 30000;
    const size_t length = before + random() % (2 * before);
    const size_t anchor = marks::anchor_of(before);
    const std::vector<size_t> samples = marks::samples(length, anchor);
    ASSERT_LE(samples.size(), kMaxMarks);
    const std::vector<size_t> tips = marks::tips(before, anchor);
    const size_t deepest = *std::ranges::find_first_of(samples, tips);
    ASSERT_LE(before - 1 - deepest, (length - before) / 12) << before << " " << length;
  }
}

TEST(Directory, KeepsTenantsApartAndAFloodTakesFewOfAnothersHints) {
  Directory directory(4096);
  const std::vector<NodeTag> nodes{3, 5};
  for (Mark mark = 0; mark < 500; ++mark) directory.advertise("a", "alpha", {&mark, 1}, nodes);
  for (Mark mark = 500; mark < 50000; ++mark) directory.advertise("b", "beta", {&mark, 1}, nodes);
  size_t kept = 0;
  for (Mark mark = 0; mark < 500; ++mark) {
    kept += directory.resolve("a", "alpha", {&mark, 1}, {}).nodes == nodes ? 1 : 0;
    ASSERT_TRUE(directory.resolve("b", "beta", {&mark, 1}, {}).nodes.empty());
  }
  EXPECT_GE(kept, 485U);
}

TEST(Search, AReturningChainReachesAtMostThreeOf256Nodes) {
  Conversations talk({.nodes = 256, .blocks_per_node = 4000, .block_tokens = 16}, 48, 40);
  talk.start(60);
  for (int round = 0; round < 6; ++round) {
    for (size_t chain = 0; chain < talk.chains.size(); ++chain) {
      const auto outcome = talk.turn(chain, 100);
      ASSERT_EQ(outcome.hits, outcome.stored);
      ASSERT_LE(outcome.reached, 3);
    }
  }
  EXPECT_GT(talk.chains[0].size(), 256U);  // so that they have passed an anchor
}

TEST(Search, FindsWhatAskingEveryoneWouldWhileNodesComeAndGo) {
  for (const size_t replicas : {1, 2}) {
    Conversations talk({12, 4000, 16, replicas}, 24, 30);
    talk.start(20);
    int64_t hits = 0;
    int64_t stored = 0;
    for (size_t round = 0; round < 16; ++round) {
      talk.cluster.cluster().set_up(round / 2, round % 2 == 1);
      for (size_t chain = 0; chain < talk.chains.size(); ++chain) {
        const auto outcome = talk.turn(chain, 20);
        hits += outcome.hits;
        stored += outcome.stored;
      }
    }
    EXPECT_GE(hits, stored * 995 / 1000) << replicas;
  }
}

TEST(Search, ChainsOnOneRootAreFoundWhenEveryHintIsLost) {
  Conversations talk({.nodes = 16, .blocks_per_node = 4000, .block_tokens = 16}, 20, 200);
  talk.start(8);
  for (size_t node = 0; node < 16; ++node) talk.cluster.cluster().set_up(node, true);
  for (size_t chain = 0; chain < talk.chains.size(); ++chain) {
    const auto before = std::ssize(talk.chains[chain]);
    ASSERT_EQ(talk.turn(chain, 700, false).hits, before);
    ASSERT_LE(talk.turn(chain, 10).reached, 3);
  }
}

TEST(Search, TurnsToAnotherCopyIfANodeLosesItsOwnAfterTheProbe) {
  const std::vector<Key> chain = keys_from(0, 20);
  for (const bool fails : {false, true}) {
    std::vector<std::unique_ptr<Store>> stores;
    std::vector<TestStore*> nodes;
    while (nodes.size() < 4) {
      auto store = std::make_unique<TestStore>(64);
      nodes.push_back(store.get());
      stores.push_back(std::move(store));
    }
    nodes[0]->put(chain);
    nodes[2]->put(chain);
    SimulatedCluster simulated(kSpace, std::move(stores));
    PausingCluster cluster(simulated, [&] {
      if (fails) return simulated.set_up(0, false);
      nodes[0]->now_ms += 60'000;
      nodes[0]->put_others(1, 64 * kBlock);
      ASSERT_EQ(nodes[0]->presence(chain), std::string(chain.size(), '0'));
    });
    EXPECT_EQ(Search(cluster, {chain, kBlock}).prefix(), chain.size()) << fails;
  }
}

TEST(Search, AChainMayBeLongerThanANode) {
  for (const size_t nodes : {3, 8}) {
    Conversations talk({.nodes = nodes, .blocks_per_node = 400, .block_tokens = 16}, 1, 0);
    for (auto before = int64_t{0}; before < 800; before = std::ssize(talk.chains[0])) {
      ASSERT_EQ(talk.turn(0, 60, false).hits, before);
    }
  }
}

TEST(LocationCache, ServesOtherShardsButNotOtherModelsOrBranches) {
  const std::vector<Key> keys = keys_from(0, 30);
  const Keys all = keys;
  LocationCache cache;
  ChainLocation planned{{{7, 0, 25}}, {{7, 0, 25}}, {}, {7}, 10, {}};
  cache.add({1, 1}, all.first(20), planned, 1, true);
  EXPECT_EQ(cache.for_get({2, 1}, all.subspan(4, 3))->holders[0].end, 21U);
  EXPECT_FALSE(cache.for_get({3, 2}, all.first(10)));
  EXPECT_FALSE(cache.for_put({1, 1}, keys[9], keys_from(100, 2), 1, {}));
  EXPECT_FALSE(cache.for_put({1, 1}, keys[9], all.subspan(10, 10), 2, {}));
  EXPECT_TRUE(cache.for_put({1, 1}, keys[19], all.subspan(20, 3), 1, {"s", "salt"}));
  EXPECT_EQ(cache.for_put({1, 1}, keys[22], all.subspan(23, 2), 1, {})->location.salt, "salt");
  EXPECT_FALSE(cache.for_put({1, 1}, keys[24], all.subspan(25, 1), 1, {}));  // a new stripe
  EXPECT_EQ(cache.nodes_of("s"), std::vector<NodeId>{7});

  ChainLocation other{{}, {{9, 0, 25}}, {}, {7}, 10, {}};
  cache.add({2, 1}, all.first(20), other, 1, true);
  EXPECT_EQ(other.nodes(), std::vector<NodeId>{9});  // The first shard's chain has grown since.
  cache.add({3, 1}, all.first(20), planned, 1, true);
  EXPECT_EQ(planned.nodes(), std::vector<NodeId>{9});
}

}  // namespace
}  // namespace ctxmem
