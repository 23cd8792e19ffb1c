#pragma once

#include <set>

#include "routing/cluster.h"
#include "routing/directory.h"
#include "store/store.h"

namespace ctxmem {

// A cluster whose nodes are Stores and Directories in this process. It counts what it is asked.
class SimulatedCluster final : public Cluster {
 public:
  SimulatedCluster(std::string_view space, std::vector<std::unique_ptr<Store>> stores);

  // A node that is down answers nothing. One that comes back has a new id, and has lost its
  // entries.
  void set_up(size_t node, bool up);
  Store& store(size_t node) { return *stores_[node]; }
  // Counts the node as reached. Null if it is down or has restarted.
  Store* reach(NodeId id);

  Holders resolve(size_t node, std::vector<Mark> marks, std::vector<uint16_t> tips) override;
  void advertise(size_t node, std::vector<Mark> marks, std::vector<NodeTag> nodes) override;
  std::vector<std::optional<Found>> find(Nodes nodes, Keys keys, Intent intent) override;
  std::vector<std::optional<PlacementInfo>> probe(Nodes nodes, Keys keys) override;

  std::set<size_t> reached;  // since the caller has last cleared it

 private:
  std::string_view space_;
  std::vector<std::unique_ptr<Store>> stores_;
  std::vector<std::unique_ptr<Directory>> directories_;
  uint64_t boots_ = 0;
};

}  // namespace ctxmem
