#include "simulate/simulated_cluster.h"

namespace ctxmem {

SimulatedCluster::SimulatedCluster(std::string_view space,
                                   std::vector<std::unique_ptr<Store>> stores)
    : space_(space), stores_(std::move(stores)), directories_(stores_.size()) {
  for (size_t node = 0; node < stores_.size(); ++node) {
    members.push_back({.name = hash_text("node" + std::to_string(node))});
    set_up(node, true);
  }
}

void SimulatedCluster::set_up(size_t node, bool up) {
  members[node].id = up ? hash_text("boot" + std::to_string(++boots_)) : 0;
  directories_[node] = std::make_unique<Directory>(stores_[node]->max_blocks());
}

Store* SimulatedCluster::reach(NodeId id) {
  const size_t node = std::ranges::find(members, id, &Member::id) - members.begin();
  if (id == 0 || node == members.size()) return nullptr;
  reached.insert(node);
  return stores_[node].get();
}

Holders SimulatedCluster::resolve(size_t node, std::vector<Mark> marks,
                                  std::vector<uint16_t> tips) {
  reached.insert(node);
  return directories_[node]->resolve(space_, {}, marks, tips);
}

void SimulatedCluster::advertise(size_t node, std::vector<Mark> marks, std::vector<NodeTag> nodes) {
  reached.insert(node);
  directories_[node]->advertise(space_, {}, marks, nodes);
}

std::vector<std::optional<Found>> SimulatedCluster::find(Nodes nodes, Keys keys, Intent intent) {
  std::vector<std::optional<Found>> replies(nodes.size());
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (Store* node = reach(members[nodes[i]].id)) replies[i] = node->find(space_, keys, intent);
  }
  return replies;
}

std::vector<std::optional<PlacementInfo>> SimulatedCluster::probe(Nodes nodes, Keys keys) {
  std::vector<std::optional<PlacementInfo>> replies(nodes.size());
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (Store* node = reach(members[nodes[i]].id)) replies[i] = node->placement_info(space_, keys);
  }
  return replies;
}

}  // namespace ctxmem
