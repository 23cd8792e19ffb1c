#include "client/queries.h"

#include "client/remote_cluster.h"

namespace ctxmem {
namespace {

auto ask_presence(std::span<const Peer> peers, const auto& query, Steady::time_point deadline) {
  return ask_all<wire::Presence>(peers, query, deadline, [&](const wire::Presence& reply) {
    return reply.statuses.size() == query.keys.size();
  });
}

}  // namespace

void LookupCall::plan(ClusterClient& cluster) {
  const auto peers = cluster.peers(target_.deadline);
  const bool alone = peers->size() == 1 && !peers->front().others_absent;
  const bool chain = kind_ == Kind::kSurvey || (kind_ == Kind::kPrefix && !alone);
  if (chain && RemoteCluster::can_search(*peers, statuses_.size())) return search(cluster, *peers);
  if (kind_ == Kind::kPeek && all_at_location(cluster, *peers)) return;
  for (size_t first = 0; first < statuses_.size() && going(); first += wire::kMaxLookupKeys) {
    const size_t count = std::min(wire::kMaxLookupKeys, statuses_.size() - first);
    const auto answers = std::span(statuses_).subspan(first, count);
    const bool answered = kind_ == Kind::kPeek ? peek(*peers, keys(first, count), answers)
                          : alone && kind_ != Kind::kSurvey
                              ? ask_one(*peers, keys(first, count), answers)
                              : ask_several(*peers, keys(first, count), answers);
    if (!answered) {
      OutcomeCounts lost;
      lost[LookupOutcome::kNodeDown] = statuses_.size() - first;
      if (kind_ != Kind::kPeek) peers->front().pool->report(lost);
      return;
    }
    if (kind_ != Kind::kPrefix) continue;
    const auto miss = std::ranges::find(answers, Status::kMissing);
    std::fill(miss, answers.end(), Status::kMissing);
    if (miss != answers.end()) stop(Status::kMissing);
  }
  const auto miss = std::ranges::find(statuses_, Status::kMissing);
  if (kind_ == Kind::kSurvey && miss != statuses_.end()) {
    mark_if_awaited(*peers, miss - statuses_.begin());
  }
}

void LookupCall::search(ClusterClient& cluster, const Peers& peers) {
  RemoteCluster members(peers, target_.space, target_.deadline);
  Search::Request request = members.request(target_.keys);
  request.replicas = replicas_;
  Search search(members, request);
  if (peers.size() > 1) {
    ChainLocation location = search.plan();
    cluster.locations.add(members.owner(), target_.keys, location, replicas_, true);
    search.announce(location);
  }

  const auto& found = search.found();
  const auto best = std::ranges::max_element(found, {}, [](const std::optional<Found>& one) {
    return one ? std::ranges::count_if(one->outcomes, is_hit) : -1;
  });
  if (!*best) {
    OutcomeCounts lost;
    lost[LookupOutcome::kNodeDown] = statuses_.size();
    return peers.front().pool->report(lost);
  }
  std::vector<LookupOutcome> outcomes = search.outcomes();
  const bool absent = search.asked_all() && std::ranges::any_of(peers, &Peer::others_absent);
  if (absent || !search.all_answered()) {
    std::ranges::replace(outcomes, LookupOutcome::kNeverStored, LookupOutcome::kNodeDown);
  }
  settle(outcomes, statuses_, peers[best - found.begin()]);
  const auto rest = std::span(statuses_).subspan(search.prefix());
  if (kind_ == Kind::kPrefix) std::ranges::fill(rest, Status::kMissing);
  if (kind_ == Kind::kSurvey && search.awaited()) rest.front() = Status::kBusy;
}

// Only a block that is found settles the question, since another client may have put it elsewhere.
bool LookupCall::all_at_location(ClusterClient& cluster, const Peers& peers) {
  if (peers.size() <= Search::kSmallCluster) return false;
  const auto location =
      cluster.locations.for_get(RemoteCluster::owner_of(target_.space), target_.keys);
  if (!location) return false;
  Peers holders;
  for (const NodeId id : location->nodes()) {
    if (const Peer* peer = peer_with(peers, id)) holders.push_back(*peer);
  }
  if (peek(holders, target_.keys, statuses_) &&
      std::ranges::count(statuses_, Status::kMissing) == 0) {
    return true;
  }
  std::ranges::fill(statuses_, kPending);
  return false;
}

// No node knows the joined result, so it is reported to the node with the most hits, which counts
// it.
void LookupCall::settle(std::span<const LookupOutcome> outcomes, std::span<Status> answers,
                        const Peer& best) {
  std::ranges::transform(outcomes, answers.begin(), status_of);
  if (kind_ == Kind::kSurvey) {
    std::ranges::transform(outcomes, sizes_.begin() + (answers.data() - statuses_.data()),
                           [](LookupOutcome outcome) { return static_cast<uint32_t>(outcome); });
  }
  best.pool->report(OutcomeCounts::of(outcomes, kind_ == Kind::kPrefix));
}

// A put that has ended since the first question counts too, so that the caller asks again.
void LookupCall::mark_if_awaited(const Peers& peers, size_t key) {
  for (const auto& reply : ask_all<wire::PlacementInfo>(
           peers, wire::Place{target_.space, keys(key, 1)}, target_.deadline,
           [](auto& r) { return r.statuses.size() == 1; })) {
    if (reply && reply->statuses[0] != Status::kMissing) statuses_[key] = Status::kBusy;
  }
}

bool LookupCall::ask_one(const Peers& peers, std::vector<Key> keys, std::span<Status> answers) {
  if (kind_ == Kind::kEach) {
    const auto replies =
        ask_presence(peers, wire::Exists{target_.space, std::move(keys)}, target_.deadline);
    const auto& reply = replies[0];
    if (!reply) return false;
    std::ranges::replace_copy_if(
        reply->statuses, answers.begin(), [](Status status) { return status != Status::kOk; },
        Status::kMissing);
    return true;
  }
  const auto reply =
      ask_all<wire::Prefix>(peers, wire::Lookup{target_.space, std::move(keys)}, target_.deadline,
                            [&](auto& r) { return r.count <= answers.size(); })[0];
  if (!reply) return false;
  std::ranges::fill(answers.first(reply->count), Status::kOk);
  std::ranges::fill(answers.subspan(reply->count), Status::kMissing);
  return true;
}

// A chain may lie on several nodes, so their answers are joined.
bool LookupCall::ask_several(const Peers& peers, std::vector<Key> keys, std::span<Status> answers) {
  const bool prefix = kind_ == Kind::kPrefix;
  const auto replies = ask_all<wire::LookupOutcomes>(
      peers, wire::Seek{target_.space, std::move(keys), prefix}, target_.deadline,
      [&](auto& r) { return r.outcomes.size() == answers.size(); });
  const bool whole = std::ranges::none_of(peers, &Peer::others_absent) &&
                     std::ranges::all_of(replies, &std::optional<wire::LookupOutcomes>::has_value);
  std::vector<LookupOutcome> outcomes(
      answers.size(), whole ? LookupOutcome::kNeverStored : LookupOutcome::kNodeDown);
  std::pair<ptrdiff_t, const Peer*> best{-1, nullptr};
  for (size_t node = 0; node < peers.size(); ++node) {
    if (!replies[node]) continue;
    const std::vector<LookupOutcome>& own = replies[node]->outcomes;
    std::ranges::transform(outcomes, own, outcomes.begin(),
                           [](LookupOutcome a, LookupOutcome b) { return std::min(a, b); });
    const ptrdiff_t hits = std::ranges::count_if(own, is_hit);
    if (hits > best.first) best = {hits, &peers[node]};
  }
  if (best.second == nullptr) return false;
  settle(outcomes, answers, *best.second);
  return true;
}

bool LookupCall::peek(const Peers& peers, const std::vector<Key>& keys, std::span<Status> answers) {
  const PresenceByNode presence = peek_all(peers, target_.space, keys, target_.deadline);
  if (std::ranges::all_of(presence, &std::vector<bool>::empty)) return false;
  for (size_t i = 0; i < answers.size(); ++i) {
    const auto has = [i](const std::vector<bool>& held) { return !held.empty() && held[i]; };
    answers[i] = std::ranges::any_of(presence, has) ? Status::kOk : Status::kMissing;
  }
  return true;
}

void SessionCall::plan(ClusterClient& cluster) {
  Peers peers = *cluster.peers(target_.deadline);
  // A hint is about the turn that has just been put, so other nodes have no use for it.
  if (request_.action >= SessionAction::kToolCall && peers.size() > Search::kSmallCluster) {
    const std::vector<NodeId> nodes = cluster.locations.nodes_of(request_.session);
    const auto elsewhere = [&](const Peer& peer) {
      return std::ranges::count(nodes, peer.id) == 0;
    };
    if (!std::ranges::all_of(peers, elsewhere)) std::erase_if(peers, elsewhere);
  }
  for (const auto& reply : ask_all<wire::SessionResult>(peers, request_, target_.deadline,
                                                        [](auto&) { return true; })) {
    if (!reply) continue;
    if (statuses_[0] == kPending || reply->status != Status::kOk) statuses_[0] = reply->status;
    sizes_[0] += reply->blocks;
  }
}

PresenceByNode peek_all(std::span<const Peer> peers, const std::string& space, Keys keys,
                        Steady::time_point deadline) {
  PresenceByNode presence(peers.size());
  for (size_t first = 0; first < keys.size(); first += wire::kMaxLookupKeys) {
    const Keys some = keys.subspan(first, std::min(wire::kMaxLookupKeys, keys.size() - first));
    const auto replies =
        ask_presence(peers, wire::Peek{space, {some.begin(), some.end()}}, deadline);
    for (size_t node = 0; node < peers.size(); ++node) {
      if (!replies[node]) continue;
      presence[node].resize(keys.size());
      for (size_t i = 0; i < some.size(); ++i) {
        presence[node][first + i] = replies[node]->statuses[i] == Status::kOk;
      }
    }
  }
  return presence;
}

}  // namespace ctxmem
