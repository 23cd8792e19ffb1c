// How far apart two PCI devices are, by sysfs.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>

namespace ctxmem::rdma {

// Where a device or a process is. Whatever sysfs does not tell is empty or -1.
struct Location {
  std::filesystem::path bridges;  // from the host bridge, such as pci0000:16, down to the device
  int numa_node = -1;

  // `device` is its folder in sysfs, or a link to it.
  static Location of_device(const std::filesystem::path& device);
  // A process has a NUMA node only if it may run on no other.
  static Location of_this_process();

  bool operator==(const Location&) const = default;
};

// What lies between them, from nearest to farthest.
enum class Distance : uint8_t { kSwitch, kSwitches, kHostBridge, kNumaNode, kSystem };

Distance distance_between(const Location& a, const Location& b);
// To the nearest of them.
Distance distance_between(const Location& a, std::span<const Location> others);

}  // namespace ctxmem::rdma
