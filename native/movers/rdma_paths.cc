#include "movers/rdma_paths.h"

#include <arpa/inet.h>

#include <algorithm>
#include <map>

namespace ctxmem::rdma {
namespace {

using wire::Fabric;
using wire::Gid;

int common_bits(const Gid& a, const Gid& b) {
  for (size_t i = 0; i < a.size(); ++i) {
    const auto differing = static_cast<uint8_t>(a[i] ^ b[i]);
    if (differing != 0) return static_cast<int>(8 * i) + std::countl_zero(differing);
  }
  return 128;
}

bool is_ipv4(const Gid& gid) {
  return common_bits(gid, {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff}) >= 96;
}

bool is_link_local(const Gid& gid) {
  return is_ipv4(gid) ? gid[12] == 169 && gid[13] == 254 : common_bits(gid, {0xfe, 0x80}) >= 10;
}

// Lower is better. InfiniBand GIDs look link-local, but its subnet manager routes them.
int rank(const Path& path) {
  if (path.fabric == Fabric::kInfiniBand) return 0;
  if (path.fabric == Fabric::kRoceV1) return 4;
  if (is_link_local(path.gid)) return 3;
  return is_ipv4(path.gid) ? 1 : 2;
}

// Each port's path with the lowest cost, grouped by that cost.
template <typename Cost>
std::map<int, std::vector<Path>> best_of_each_port(std::vector<Path> paths, Cost cost) {
  std::ranges::stable_sort(paths, {}, cost);
  std::map<int, std::vector<Path>> groups;
  std::map<std::pair<std::string, int>, bool> taken;
  for (const Path& path : paths) {
    if (!std::exchange(taken[{path.device, path.port}], true)) groups[cost(path)].push_back(path);
  }
  return groups;
}

// The source address is known to reach the node, so its kind is preferred on every RoCE port.
auto address_cost(const std::vector<Path>& usable, const Gid& source) {
  const auto proven = std::ranges::find_if(
      usable, [&](const Path& p) { return p.fabric == Fabric::kRoceV2 && p.gid == source; });
  const int preferred = proven != usable.end() ? rank(*proven) : -1;
  return [preferred](const Path& path) { return rank(path) == preferred ? 1 : 2 * rank(path); };
}

// The ports that can talk to `peer`, in groups from the nearest address to the farthest.
std::map<int, std::vector<Path>> ports_towards(std::vector<Path> paths, Fabric fabric,
                                               const Gid& peer) {
  std::erase_if(paths, [&](const Path& path) {
    return path.fabric != fabric || is_ipv4(path.gid) != is_ipv4(peer) ||
           is_link_local(path.gid) != is_link_local(peer);
  });
  // On a rail-optimised fabric the longest prefix is the client's rail. Bits beyond the usual
  // subnet say nothing, and would send every client of a flat fabric to one NIC.
  const int subnet_bits = is_ipv4(peer) ? 120 : 64;
  return best_of_each_port(
      paths, [&](const Path& path) { return -std::min(subnet_bits, common_bits(path.gid, peer)); });
}

}  // namespace

std::string text_of(const Gid& gid) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  return inet_ntop(AF_INET6, gid.data(), text.data(), text.size());
}

std::string Path::describe() const {
  constexpr std::array kFabrics{"InfiniBand", "RoCE v1", "RoCE v2"};
  return device + ":" + std::to_string(port) + ":" + std::to_string(gid_index) + " (" +
         kFabrics.at(static_cast<size_t>(fabric)) + ", " + text_of(gid) + ", MTU " +
         std::to_string(mtu) + ")";
}

std::vector<Path> usable_paths(const std::vector<Path>& found,
                               const std::vector<PathFilter>& filters) {
  std::vector<Path> usable;
  for (const Path& path : found) {
    const auto allows = [&](const PathFilter& filter) {
      return filter.device == path.device && filter.port.value_or(path.port) == path.port &&
             filter.gid_index.value_or(path.gid_index) == path.gid_index;
    };
    if (path.active && path.gid != Gid{} &&
        (filters.empty() || std::ranges::any_of(filters, allows))) {
      usable.push_back(path);
    }
  }
  return usable;
}

std::vector<Path> best_paths(const std::vector<Path>& usable, const Gid& source) {
  std::vector<Path> paths = usable;
  std::ranges::stable_partition(paths, [&](const Path& path) { return path.gid == source; });
  std::vector<Path> best;
  for (const auto& [cost, group] : best_of_each_port(paths, address_cost(usable, source))) {
    std::ranges::copy(group, std::back_inserter(best));
  }
  return best;
}

std::vector<PortPair> rank_pairs(const std::vector<Path>& usable,
                                 const std::optional<std::vector<wire::Port>>& remote,
                                 const ClientLocality& locality) {
  std::vector<Path> theirs;
  for (const wire::Port& port : remote.value_or(std::vector<wire::Port>{})) {
    theirs.push_back({.device = {}, .port = port.number, .fabric = port.fabric, .gid = port.gid});
  }
  int fastest = 0;
  for (const Path& path : usable) fastest = std::max(fastest, path.gbps);
  const auto cost_of_address = address_cost(usable, locality.source);

  std::map<std::tuple<bool, int, Distance, int>, std::vector<PortPair>> by_cost;
  for (const Path& local : best_paths(usable, locality.source)) {
    const auto add = [&](const Gid& gid, int remoteness) {
      by_cost[{2 * local.gbps < fastest, cost_of_address(local),
               distance_between(local.location, locality.locations), remoteness}]
          .push_back({local, gid, remoteness == 0, 0});
    };
    if (!remote) add({}, 0);
    int remoteness = 0;
    for (const auto& [cost, group] : ports_towards(theirs, local.fabric, local.gid)) {
      for (const Path& port : group) add(port.gid, remoteness);
      remoteness = 1;
    }
  }
  std::vector<PortPair> pairs;
  int rank = 0;
  for (auto& [cost, group] : by_cost) {
    for (PortPair& pair : group) pairs.emplace_back(std::move(pair)).rank = rank;
    ++rank;
  }
  return pairs;
}

std::vector<Path> paths_towards(const std::vector<Path>& usable, Fabric fabric, const Gid& peer) {
  const auto groups = ports_towards(usable, fabric, peer);
  return groups.empty() ? std::vector<Path>{} : groups.begin()->second;
}

uint16_t common_mtu(uint16_t ours, uint16_t theirs) {
  const uint16_t mtu = std::bit_floor(std::min({ours, theirs, uint16_t{4096}}));
  return mtu >= 256 ? mtu : 0;
}

std::vector<Bytes> split_region(Bytes memory, uint64_t max_region) {
  const uint64_t step = std::bit_floor(max_region);
  std::vector<Bytes> regions;
  while (!memory.empty()) {
    regions.push_back(memory.first(std::min<uint64_t>(step, memory.size())));
    memory = memory.subspan(regions.back().size());
  }
  return regions;
}

}  // namespace ctxmem::rdma
