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

}  // namespace

std::string Path::describe() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(AF_INET6, gid.data(), text.data(), text.size());
  constexpr std::array kFabrics{"InfiniBand", "RoCE v1", "RoCE v2"};
  return device + ":" + std::to_string(port) + ":" + std::to_string(gid_index) + " (" +
         kFabrics.at(static_cast<size_t>(fabric)) + ", " + text.data() + ", MTU " +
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

std::vector<std::vector<Path>> rank_paths(const std::vector<Path>& usable, const Gid& source) {
  const auto is_source = [&](const Path& p) {
    return p.fabric == Fabric::kRoceV2 && p.gid == source;
  };
  // The source address is known to reach the node, so its kind goes first on the other ports too.
  const auto proven = std::ranges::find_if(usable, is_source);
  std::vector<Path> paths = usable;
  std::ranges::stable_partition(paths, is_source);
  const auto cost = [&](const Path& path) {
    return proven != usable.end() && rank(path) == rank(*proven) ? -1 : rank(path);
  };
  std::vector<std::vector<Path>> ranks;
  for (auto& group : best_of_each_port(paths, cost)) ranks.push_back(std::move(group.second));
  return ranks;
}

std::vector<Path> paths_towards(const std::vector<Path>& usable, Fabric fabric, const Gid& peer) {
  std::vector<Path> paths = usable;
  std::erase_if(paths, [&](const Path& path) {
    return path.fabric != fabric || is_ipv4(path.gid) != is_ipv4(peer) ||
           is_link_local(path.gid) != is_link_local(peer);
  });
  // On a rail-optimised fabric the longest prefix is the client's rail. Bits beyond the usual
  // subnet say nothing, and would send every client of a flat fabric to one NIC.
  const int subnet_bits = is_ipv4(peer) ? 120 : 64;
  const auto groups = best_of_each_port(
      paths, [&](const Path& path) { return -std::min(subnet_bits, common_bits(path.gid, peer)); });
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
