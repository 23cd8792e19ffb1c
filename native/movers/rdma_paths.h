// Which device, GID and MTU to use, and how to split memory: pure functions of what was found.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "wire/messages.h"

namespace ctxmem::rdma {

// One entry of one port's GID table.
struct Path {
  std::string device;
  uint8_t port = 1;
  int gid_index = 0;
  wire::Fabric fabric = wire::Fabric::kRoceV2;
  wire::Gid gid{};
  uint16_t lid = 0;
  uint16_t mtu = 1024;
  uint32_t max_message = kGiB;
  bool active = true;

  std::string describe() const;
};

// What the user asked for: DEVICE[:PORT[:GID_INDEX]].
struct PathFilter {
  std::string device;
  std::optional<int> port;
  std::optional<int> gid_index;
};

// Every active path that the filters allow; all of them if there are no filters.
std::vector<Path> usable_paths(const std::vector<Path>& found,
                               const std::vector<PathFilter>& filters);

// A client's choice, one path a port, in ranks from best to worst. Connections are spread over
// the first rank that works. `source` is the address from which the client reaches the node.
std::vector<std::vector<Path>> rank_paths(const std::vector<Path>& usable, const wire::Gid& source);

// The node's choice for a client's end: the paths nearest to it, one a port. Empty if none fits.
std::vector<Path> paths_towards(const std::vector<Path>& usable, wire::Fabric fabric,
                                const wire::Gid& peer);

// The largest MTU that both ends have; 0 if there is none.
uint16_t common_mtu(uint16_t ours, uint16_t theirs);

// Cuts memory into regions that a device can register.
std::vector<Bytes> split_region(Bytes memory, uint64_t max_region);

}  // namespace ctxmem::rdma
