#include "client/migrate.h"

namespace ctxmem {

void MigrateCall::plan(ClusterClient& cluster) {
  const auto all = cluster.peers(target_.deadline);
  const Peer& source = all->front();
  Peers others;
  for (Peer peer : std::span(*all).subspan(1)) {
    // A pool node that demotes to the source reports the source's blocks as its own, so it cannot
    // take them.
    if (peer.backing == source.name) continue;
    peer.behind = peer.behind && peer.name != source.backing;
    others.push_back(std::move(peer));
  }
  auto offers = collect_offers(others, target_.space, target_.keys, target_.deadline);
  // All steps of a repair must choose the same node, however the fills change meanwhile.
  for (placement::Offer& offer : offers) {
    if (offer.info && goal_ == Goal::kRepair) offer.info->used = 0;
  }
  const std::vector<size_t> ranked = placement::rank(offers, target_.keys.front());

  std::map<size_t, std::vector<size_t>> blocks_by_node;
  for (size_t i = 0; i < statuses_.size(); ++i) {
    const auto keeps = [&](const placement::Offer& offer) {
      return offer.has(i) && offer.info->open && offer.info->statuses[i] == Status::kOk;
    };
    if (std::ranges::any_of(offers, keeps)) statuses_[i] = Status::kOk;
    const auto node = std::ranges::find_if(ranked, [&](size_t n) { return !keeps(offers[n]); });
    const Goal needed = statuses_[i] == Status::kOk ? Goal::kReplace : Goal::kRepair;
    if (node != ranked.end() && goal_ >= needed) {
      blocks_by_node[*node].push_back(i);
    }
  }
  const std::atomic<uint64_t>& copied = cluster.stats().copied_bytes;
  const uint64_t limit = goal_ == Goal::kRepair ? copied + kRepairBytes : UINT64_MAX;
  PrefixCopier copier(target_.space, target_.deadline, durability_,
                      [&] { return going() && copied < limit; });
  for (const auto& [node, blocks] : blocks_by_node) {
    std::vector<Key> keys;
    for (const size_t i : blocks) keys.push_back(target_.keys[i]);
    if (!copier.copy(*source.pool, *others[node].pool, keys)) continue;
    for (const size_t i : blocks) statuses_[i] = Status::kOk;
  }
}

}  // namespace ctxmem
