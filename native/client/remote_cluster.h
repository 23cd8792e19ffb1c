#pragma once

#include "client/cluster_client.h"
#include "routing/search.h"

namespace ctxmem {

// A client's nodes, for the searches of one call in one namespace.
class RemoteCluster final : public Cluster {
 public:
  RemoteCluster(const Peers& peers, const std::string& space, Steady::time_point deadline);

  // Whether a chain of that many keys can be searched for. Otherwise a call asks every node.
  static bool can_search(const Peers& peers, size_t keys);

  Search::Request request(Keys keys) const;
  LocationCache::Owner owner() const { return owner_of(space_); }
  static LocationCache::Owner owner_of(const std::string& space);

  Holders resolve(size_t node, std::vector<Mark> marks, std::vector<uint16_t> tips) override;
  void advertise(size_t node, std::vector<Mark> marks, std::vector<NodeTag> nodes) override;
  std::vector<std::optional<Found>> find(Nodes nodes, Keys keys, Intent intent) override;
  std::vector<std::optional<PlacementInfo>> probe(Nodes nodes, Keys keys) override;

 private:
  template <typename Reply, typename Result>
  std::vector<std::optional<Result>> ask(Nodes nodes, const auto& request, auto fits);

  const Peers& peers_;
  const std::string& space_;
  Steady::time_point deadline_;
};

// Null if that node is down, or has restarted.
const Peer* peer_with(const Peers& peers, NodeId id);

}  // namespace ctxmem
