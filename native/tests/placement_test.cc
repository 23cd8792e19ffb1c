#include "routing/placement.h"

#include <gtest/gtest.h>

#include "tests/test_store.h"

namespace ctxmem::placement {
namespace {

using Nodes = std::vector<size_t>;

// Of three keys, the node has the first `held`.
Offer offer(uint64_t name, size_t held, uint64_t used, uint32_t branches = 0,
            uint64_t prefix_bytes = 10) {
  PlacementInfo info{std::vector(3, Status::kMissing), branches, held > 0 ? prefix_bytes : 0, used,
                     1000};
  std::fill_n(info.statuses.begin(), held, Status::kOk);
  return {name, false, info};
}

Nodes chosen(const std::vector<Offer>& offers, size_t replicas = 1, uint64_t first_key = 0) {
  return for_chain(offers, keys_from(first_key, 3), replicas).nodes;
}

TEST(Placement, AChainStaysUnlessItsPrefixIsShared) {
  EXPECT_EQ(chosen({offer(1, 2, 700), offer(2, 1, 0)}), Nodes{0});
  EXPECT_EQ(chosen({offer(1, 2, 700, 1), offer(2, 0, 0)}), Nodes{0});
  EXPECT_EQ(chosen({offer(1, 2, 700, 2), offer(2, 0, 0)}), Nodes{1});
  EXPECT_EQ(chosen({offer(1, 2, 700, 1), offer(2, 2, 600, 1), offer(3, 0, 0)}), Nodes{2});
  EXPECT_EQ(chosen({offer(1, 3, 700, 9), offer(2, 0, 0)}), Nodes{0});
}

TEST(Placement, ADeepForkMovesOnlyIfTheCopyPays) {
  EXPECT_EQ(chosen({offer(1, 2, 300, 5, 200), offer(2, 0, 150)}), Nodes{0});
  EXPECT_EQ(chosen({offer(1, 2, 700, 5, 300), offer(2, 0, 0)}), Nodes{0});
}

TEST(Placement, NodesThatAreClosedSilentOrBehindComeLast) {
  std::vector offers{offer(1, 2, 0), offer(2, 0, 0), offer(3, 0, 0), offer(4, 0, 500)};
  offers[0].info->open = false;
  offers[1].info.reset();
  offers[2].behind = true;
  const Choice choice = for_chain(offers, keys_from(0, 3), 2);
  EXPECT_EQ(choice.nodes, Nodes{3});
  EXPECT_EQ(choice.holders, Nodes{0});
  EXPECT_EQ(choice.depth, 2U);
  offers[3].info.reset();
  EXPECT_EQ(chosen(offers), Nodes{2});
}

TEST(Placement, FullNodesWinInProportionToTheirRoomInAnyOrder) {
  std::vector offers{offer(1, 0, 800), offer(2, 0, 2990)};
  offers[1].info->room = 3000;
  size_t larger = 0;
  for (uint64_t key = 0; key < 4000; ++key) {
    const size_t node = chosen(offers, 1, key)[0];
    ASSERT_EQ(chosen({offers[1], offers[0]}, 1, key)[0], 1 - node);
    larger += node;
  }
  EXPECT_NEAR(larger, 3000, 100);
}

}  // namespace
}  // namespace ctxmem::placement
