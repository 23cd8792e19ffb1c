#include "movers/topology.h"

#include <algorithm>
#include <fstream>

#include "base/system.h"

namespace ctxmem::rdma {

namespace fs = std::filesystem;

Location Location::of_device(const fs::path& device) {
  Location location;
  std::error_code absent;
  for (const fs::path& step : fs::canonical(device, absent)) {
    const bool host_bridge = step.string().starts_with("pci") && step.string().rfind(':') == 7;
    if (host_bridge || !location.bridges.empty()) location.bridges /= step;
  }
  if (int node = 0; std::ifstream(device / "numa_node") >> node) location.numa_node = node;
  return location;
}

Location Location::of_this_process() {
  const std::set<unsigned> nodes = usable_numa_nodes();
  return {{}, nodes.size() == 1 ? static_cast<int>(*nodes.begin()) : -1};
}

// Below the host bridge comes a root port. Each switch adds its upstream and its downstream port.
Distance distance_between(const Location& a, const Location& b) {
  const auto [rest_of_a, rest_of_b] =
      std::mismatch(a.bridges.begin(), a.bridges.end(), b.bridges.begin(), b.bridges.end());
  const auto shared = std::distance(a.bridges.begin(), rest_of_a);
  const auto apart =
      std::distance(rest_of_a, a.bridges.end()) + std::distance(rest_of_b, b.bridges.end());
  if (shared > 1) return apart <= 4 ? Distance::kSwitch : Distance::kSwitches;
  if (shared == 1) return Distance::kHostBridge;
  return a.numa_node >= 0 && a.numa_node == b.numa_node ? Distance::kNumaNode : Distance::kSystem;
}

Distance distance_between(const Location& a, std::span<const Location> others) {
  Distance nearest = Distance::kSystem;
  for (const Location& other : others) nearest = std::min(nearest, distance_between(a, other));
  return nearest;
}

}  // namespace ctxmem::rdma
