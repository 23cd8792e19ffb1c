#include "client/remote_cluster.h"

namespace ctxmem {

RemoteCluster::RemoteCluster(const Peers& peers, const std::string& space,
                             Steady::time_point deadline)
    : peers_(peers), space_(space), deadline_(deadline) {
  members.reserve(peers.size());
  for (const Peer& peer : peers) members.push_back({peer.id, peer.name_hash, peer.behind});
}

bool RemoteCluster::can_search(const Peers& peers, size_t keys) {
  return keys <= wire::kMaxLookupKeys && std::ranges::none_of(peers, &Peer::first_release);
}

Search::Request RemoteCluster::request(Keys keys) const {
  const wire::Namespace decoded = wire::Namespace::decode_with_tenant(space_);
  return {keys, decoded.block_bytes, decoded.block_tokens};
}

LocationCache::Owner RemoteCluster::owner_of(const std::string& space) {
  const std::hash<std::string> hash;
  return {hash(space), hash(wire::Namespace::decode_with_tenant(space).model)};
}

template <typename Reply, typename Result>
std::vector<std::optional<Result>> RemoteCluster::ask(Nodes nodes, const auto& request, auto fits) {
  Peers asked;
  asked.reserve(nodes.size());
  for (const size_t node : nodes) asked.push_back({peers_[node].pool});
  std::vector<std::optional<Result>> results(nodes.size());
  detail::ask_from(
      asked, 0, wire::encode(request), deadline_, [&](size_t i, Connection& connection) {
        auto reply = wire::receive<Reply>(connection.socket());
        expect_of_node(fits(reply));
        results[i] = std::move(reply);
        members[nodes[i]].id = connection.welcome().boot_id;  // It may just have come back.
      });
  return results;
}

Holders RemoteCluster::resolve(size_t node, std::vector<Mark> marks, std::vector<uint16_t> tips) {
  const size_t count = marks.size();
  const auto fits = [&](const Holders& reply) { return reply.mark < count; };
  const wire::Resolve request{space_, std::move(marks), std::move(tips)};
  return ask<wire::Holders, Holders>({&node, 1}, request, fits)[0].value_or(Holders{});
}

void RemoteCluster::advertise(size_t node, std::vector<Mark> marks, std::vector<NodeTag> nodes) {
  ask<wire::Done, wire::Done>({&node, 1},
                              wire::Advertise{space_, std::move(marks), std::move(nodes)},
                              [](wire::Done) { return true; });
}

std::vector<std::optional<Found>> RemoteCluster::find(Nodes nodes, Keys keys, Intent intent) {
  return ask<wire::Found, Found>(nodes, wire::Find{space_, {keys.begin(), keys.end()}, intent},
                                 [&](const Found& reply) { return reply.fits(keys.size()); });
}

std::vector<std::optional<PlacementInfo>> RemoteCluster::probe(Nodes nodes, Keys keys) {
  return ask<wire::PlacementInfo, PlacementInfo>(
      nodes, wire::Place{space_, {keys.begin(), keys.end()}},
      [&](const PlacementInfo& reply) { return reply.statuses.size() == keys.size(); });
}

const Peer* peer_with(const Peers& peers, NodeId id) {
  const auto peer = std::ranges::find(peers, id, &Peer::id);
  return id == 0 || peer == peers.end() ? nullptr : &*peer;
}

}  // namespace ctxmem
