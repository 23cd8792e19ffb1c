// Which device, GID and MTU to use, and how to split memory: pure functions of what was found.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "movers/topology.h"
#include "wire/rdma_messages.h"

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
  bool needs_grh = false;  // whether InfiniBand packets must carry a global route header
  int gbps = 0;
  Location location = {};

  bool operator==(const Path&) const = default;
  std::string describe() const;
};

std::string text_of(const wire::Gid& gid);

// What the user asked for: DEVICE[:PORT[:GID_INDEX]].
struct PathFilter {
  std::string device;
  std::optional<int> port;
  std::optional<int> gid_index;
};

// The fabric's options, as far as the user has set them.
struct FabricChoices {
  std::optional<uint8_t> traffic_class;
  std::optional<uint8_t> service_level;
  std::optional<uint16_t> partition_key;
  std::optional<uint8_t> ack_timeout;
  std::optional<bool> relaxed_ordering;

  wire::FabricOptions over(const wire::FabricOptions& defaults) const {
    return {traffic_class.value_or(defaults.traffic_class),
            service_level.value_or(defaults.service_level),
            partition_key.value_or(defaults.partition_key),
            ack_timeout.value_or(defaults.ack_timeout),
            relaxed_ordering.value_or(defaults.relaxed_ordering)};
  }
};

// Every active path that the filters allow; all of them if there are no filters.
std::vector<Path> usable_paths(const std::vector<Path>& found,
                               const std::vector<PathFilter>& filters);

// A port of the client's and one of the node's, which may or may not reach each other.
struct PortPair {
  Path local;
  wire::Gid remote;      // zero if the node does not list its ports, and chooses for itself
  bool nearest_address;  // whether no other port of the node's has an address nearer to the local
                         // one
  int rank;              // Lower is better. Connections are spread over the best rank that works.
};

// What a client ranks its ports by.
struct ClientLocality {
  wire::Gid source{};               // the address from which it reaches the node by TCP
  std::vector<Location> locations;  // its GPUs, or else the process itself
};

// Each of the client's ports with each of the node's, best first. A port is ranked by its speed,
// then by its kind of address, and then by its distance.
std::vector<PortPair> rank_pairs(const std::vector<Path>& usable,
                                 const std::optional<std::vector<wire::Port>>& remote,
                                 const ClientLocality& locality);

// One path for each port, with its best address.
std::vector<Path> best_paths(const std::vector<Path>& usable, const wire::Gid& source = {});

// The node's choice for a client that names no port: the paths nearest to it, one a port. Empty if
// none fits.
std::vector<Path> paths_towards(const std::vector<Path>& usable, wire::Fabric fabric,
                                const wire::Gid& peer);

// The largest MTU that both ends have; 0 if there is none.
uint16_t common_mtu(uint16_t ours, uint16_t theirs);

// Cuts memory into regions that a device can register.
std::vector<Bytes> split_region(Bytes memory, uint64_t max_region);

}  // namespace ctxmem::rdma
