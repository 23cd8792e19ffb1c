#include "movers/rdma_paths.h"

#include <arpa/inet.h>
#include <gtest/gtest.h>

namespace ctxmem::rdma {
namespace {

using wire::Fabric;
using Names = std::vector<std::string>;

wire::Gid gid(const std::string& address) {
  const std::string text = address.find(':') == std::string::npos ? "::ffff:" + address : address;
  wire::Gid parsed{};
  EXPECT_EQ(inet_pton(AF_INET6, text.c_str(), parsed.data()), 1) << text;
  return parsed;
}

// A GID table as mlx5 fills it: link-local first, and each address as RoCE v1, then v2.
void add_roce(std::vector<Path>& paths, const std::string& device, Names addresses) {
  addresses.insert(addresses.begin(), "fe80::1");
  int index = 0;
  for (const std::string& address : addresses) {
    for (const Fabric fabric : {Fabric::kRoceV1, Fabric::kRoceV2}) {
      paths.push_back({device, 1, index++, fabric, gid(address)});
    }
  }
}

Names names(const std::vector<Path>& paths) {
  Names list;
  for (const Path& path : paths) list.push_back(path.device + ":" + std::to_string(path.gid_index));
  return list;
}

// The client's ports in their ranks, for a node that does not list its own.
std::vector<Names> ranks_of(const std::vector<Path>& paths, const ClientLocality& locality) {
  std::vector<Names> ranks;
  for (const PortPair& pair : rank_pairs(paths, std::nullopt, locality)) {
    ranks.resize(pair.rank + 1);
    ranks.back().push_back(names({pair.local})[0]);
  }
  return ranks;
}

Names first_choice(const std::vector<Path>& paths, const std::string& source) {
  return ranks_of(paths, {gid(source), {}}).at(0);
}

std::vector<Path> eight_rails() {
  std::vector<Path> paths;
  for (int rail = 0; rail < 8; ++rail) {
    add_roce(paths, "nic" + std::to_string(rail), {"10." + std::to_string(rail) + ".0.5"});
  }
  return paths;
}

TEST(RdmaPaths, EightNicsEachUseTheirRoutableGid) {
  EXPECT_EQ(
      first_choice(eight_rails(), "192.0.2.1"),
      (Names{"nic0:3", "nic1:3", "nic2:3", "nic3:3", "nic4:3", "nic5:3", "nic6:3", "nic7:3"}));
}

TEST(RdmaPaths, TheNodeAnswersOnTheClientsRail) {
  EXPECT_EQ(names(paths_towards(eight_rails(), Fabric::kRoceV2, gid("10.5.1.9"))), Names{"nic5:3"});
}

TEST(RdmaPaths, TheNodeUsesEveryNicOfAFlatSubnet) {
  std::vector<Path> paths;
  add_roce(paths, "a", {"10.0.0.8"});
  add_roce(paths, "b", {"10.0.0.200"});
  EXPECT_EQ(names(paths_towards(paths, Fabric::kRoceV2, gid("10.0.0.9"))), (Names{"a:3", "b:3"}));
}

TEST(RdmaPaths, AnIpv6OnlyFabricWorks) {
  std::vector<Path> paths;
  add_roce(paths, "a", {"169.254.0.1", "2001:db8::5"});
  EXPECT_EQ(first_choice(paths, "192.0.2.1"), Names{"a:5"});
  EXPECT_EQ(names(paths_towards(paths, Fabric::kRoceV2, gid("2001:db8::9"))), Names{"a:5"});
  EXPECT_TRUE(paths_towards(paths, Fabric::kRoceV2, gid("10.0.0.1")).empty());
}

TEST(RdmaPaths, TheAddressThatReachesTheNodeBeatsTheFirstMatch) {
  std::vector<Path> paths;
  add_roce(paths, "a", {"172.17.0.1", "10.0.0.5", "2001:db8::5"});
  add_roce(paths, "b", {"10.0.0.6", "2001:db8::6"});
  EXPECT_EQ(first_choice(paths, "10.0.0.5"), (Names{"a:5", "b:3"}));
  EXPECT_EQ(first_choice(paths, "2001:db8::5"), (Names{"a:7", "b:5"}));
}

TEST(RdmaPaths, InfiniBandComesFirstAndRoceV1Last) {
  std::vector<Path> paths{{"old", 1, 0, Fabric::kRoceV1, gid("10.0.0.7")}};
  add_roce(paths, "bare", {});
  add_roce(paths, "roce", {"10.0.0.5"});
  paths.push_back({"ib", 1, 0, Fabric::kInfiniBand, gid("fe80::2:c903:0:1"), 7});
  EXPECT_EQ(ranks_of(paths, {gid("10.0.0.5"), {}}),
            (std::vector<Names>{{"ib:0"}, {"roce:3"}, {"bare:1"}, {"old:0"}}));
  EXPECT_EQ(names(paths_towards(paths, Fabric::kInfiniBand, gid("fe80::9"))), Names{"ib:0"});
}

TEST(RdmaPaths, ASlowManagementPortComesLastEvenIfItReachesTheNode) {
  const std::vector<Path> paths{{.device = "management", .gid = gid("192.0.2.1"), .gbps = 25},
                                {.device = "data", .gid = gid("2001:db8::5"), .gbps = 400}};
  EXPECT_EQ(ranks_of(paths, {gid("192.0.2.1"), {}}),
            (std::vector<Names>{{"data:0"}, {"management:0"}}));
}

TEST(RdmaPaths, PortsAreRankedByTheirDistanceFromTheGpu) {
  const auto at = [](const char* device, const char* bridges, int numa_node) {
    return Path{.device = device, .gid = gid("10.0.0.1"), .location = {bridges, numa_node}};
  };
  const std::vector<Path> paths{at("far", "pci0000:80/r/nic", 1), at("numa", "pci0000:40/r/nic", 0),
                                at("bridge", "pci0000:10/r2/nic", 0),
                                at("switches", "pci0000:10/r/up/d3/up/d/nic", 0),
                                at("switch", "pci0000:10/r/up/d2/nic", 0)};
  EXPECT_EQ(
      ranks_of(paths, {{}, {{"pci0000:10/r/up/d1/gpu", 0}}}),
      (std::vector<Names>{{"switch:0"}, {"switches:0"}, {"bridge:0"}, {"numa:0"}, {"far:0"}}));
  EXPECT_EQ(ranks_of(paths, {{}, {{"", 1}}}).at(0), Names{"far:0"});
  EXPECT_EQ(ranks_of(paths, {{}, {Location{}}}).size(), 1U);
}

TEST(RdmaPaths, EachPortIsPairedWithItsOwnRailFirst) {
  std::vector<Path> paths;
  add_roce(paths, "a", {"10.1.0.5"});
  const std::vector<wire::Port> node{{0, Fabric::kRoceV2, gid("10.0.0.9")},
                                     {1, Fabric::kRoceV2, gid("10.1.0.9")},
                                     {2, Fabric::kInfiniBand, gid("fe80::9")}};
  const std::vector<PortPair> pairs = rank_pairs(paths, node, {});
  ASSERT_EQ(pairs.size(), 2U);
  EXPECT_EQ(std::tuple(pairs[0].remote, pairs[0].nearest_address, pairs[0].rank),
            std::tuple(node[1].gid, true, 0));
  EXPECT_EQ(std::tuple(pairs[1].remote, pairs[1].nearest_address, pairs[1].rank),
            std::tuple(node[0].gid, false, 1));
}

TEST(RdmaPaths, FiltersNarrowTheChoiceToActivePorts) {
  std::vector<Path> paths;
  add_roce(paths, "a", {});
  add_roce(paths, "b", {});
  paths.push_back({.device = "down", .gid = gid("10.0.0.1"), .active = false});
  paths.push_back({.device = "unset"});
  EXPECT_EQ(names(usable_paths(paths, {})), (Names{"a:0", "a:1", "b:0", "b:1"}));
  EXPECT_EQ(names(usable_paths(paths, {{"b", {}, {}}, {"a", 1, 0}})), (Names{"a:0", "b:0", "b:1"}));
  EXPECT_TRUE(usable_paths(paths, {{"a", 2, {}}, {"down", {}, {}}}).empty());
}

TEST(RdmaPaths, PeersAgreeOnTheLowerMtu) {
  EXPECT_EQ(common_mtu(4096, 1024), 1024);
  EXPECT_EQ(common_mtu(1024, 4096), 1024);
  EXPECT_EQ(common_mtu(4096, 1500), 1024);
  EXPECT_EQ(common_mtu(9000, 9000), 4096);
  EXPECT_EQ(common_mtu(4096, 255), 0);
}

TEST(RdmaPaths, MemoryIsSplitAtTheRegionLimit) {
  const Mapping memory = Mapping::reserve(150 * kGiB);
  const auto regions = split_region(memory.bytes(), 64 * kGiB + 1);
  ASSERT_EQ(regions.size(), 3U);
  EXPECT_EQ(regions[1].data(), memory.data() + 64 * kGiB);
  EXPECT_EQ(regions[1].size(), 64 * kGiB);
  EXPECT_EQ(regions[2].size(), 22 * kGiB);
  EXPECT_EQ(split_region(memory.bytes(), UINT64_MAX).size(), 1U);
}

}  // namespace
}  // namespace ctxmem::rdma
