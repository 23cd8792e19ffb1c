#pragma once

#include "routing/marks.h"

namespace ctxmem {

// The nodes of a cluster, as a search in one namespace sees them. A client asks them over the
// network, and the simulator asks Stores in its own process. A node that does not answer has no
// reply.
class Cluster {
 public:
  struct Member {
    NodeId id = 0;      // 0 while the node is down
    uint64_t name = 0;  // a hash of its address
    bool behind = false;
  };
  using Nodes = std::span<const size_t>;  // positions among the members

  Cluster() = default;
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;
  virtual ~Cluster() = default;

  // These two are Directory's.
  virtual Holders resolve(size_t node, std::vector<Mark> marks, std::vector<uint16_t> tips) = 0;
  virtual void advertise(size_t node, std::vector<Mark> marks, std::vector<NodeTag> nodes) = 0;
  // These two ask all of the nodes at once, and are Store's find() and placement_info().
  virtual std::vector<std::optional<Found>> find(Nodes nodes, Keys keys, Intent intent) = 0;
  virtual std::vector<std::optional<PlacementInfo>> probe(Nodes nodes, Keys keys) = 0;

  std::vector<Member> members;
};

}  // namespace ctxmem
