#include "client/queries.h"

namespace ctxmem {
namespace {

template <typename Query>
auto ask_presence(std::span<const Peer> peers, const std::string& space, Keys keys,
                  Steady::time_point deadline) {
  return ask_all<wire::Presence>(
      peers, Query{space, {keys.begin(), keys.end()}}, deadline,
      [&](const wire::Presence& reply) { return reply.statuses.size() == keys.size(); });
}

}  // namespace

void LookupCall::plan(Fleet& fleet) {
  const auto peers = fleet.peers(target_.deadline);
  for (size_t first = 0; first < statuses_.size() && going(); first += wire::kMaxLookupKeys) {
    const size_t count = std::min(wire::kMaxLookupKeys, statuses_.size() - first);
    if (!ask(*peers, first, count)) return;
    if (kind_ != Kind::kPrefix) continue;
    const auto answered = std::span(statuses_).subspan(first, count);
    const auto miss = std::ranges::find(answered, Status::kMissing);
    std::fill(miss, answered.end(), Status::kMissing);
    if (miss != answered.end()) stop(Status::kMissing);
  }
}

// False if no node has answered.
bool LookupCall::ask(const Peers& peers, size_t first, size_t count) {
  const auto statuses = std::span(statuses_).subspan(first, count);
  if (kind_ == Kind::kPrefix && peers.size() == 1) {
    const auto reply =
        ask_all<wire::Prefix>(peers, wire::Lookup{target_.space, keys(first, count)},
                              target_.deadline, [&](auto& r) { return r.count <= count; })[0];
    if (!reply) return false;
    std::ranges::fill(statuses.first(reply->count), Status::kOk);
    std::ranges::fill(statuses.subspan(reply->count), Status::kMissing);
    return true;
  }
  // A chain that grew while its node was away lies on two, so the answers are joined.
  const auto query = kind_ == Kind::kPrefix ? ask_presence<wire::Seek>
                     : kind_ == Kind::kEach ? ask_presence<wire::Exists>
                                            : ask_presence<wire::Peek>;
  bool answered = false;
  for (const auto& reply :
       query(peers, target_.space, Keys(target_.keys).subspan(first, count), target_.deadline)) {
    if (!reply) continue;
    answered = true;
    for (size_t i = 0; i < count; ++i) {
      const bool held = statuses[i] == Status::kOk || reply->statuses[i] == Status::kOk;
      statuses[i] = held ? Status::kOk : Status::kMissing;
    }
  }
  return answered;
}

void SteerCall::plan(Fleet& fleet) {
  for (const auto& reply : ask_all<wire::Steered>(*fleet.peers(target_.deadline), request_,
                                                  target_.deadline, [](auto&) { return true; })) {
    if (!reply) continue;
    if (statuses_[0] == kPending || reply->status != Status::kOk) statuses_[0] = reply->status;
    sizes_[0] += reply->blocks;
  }
}

Holdings peek_all(std::span<const Peer> peers, const std::string& space, Keys keys,
                  Steady::time_point deadline) {
  Holdings holdings(peers.size());
  for (size_t first = 0; first < keys.size(); first += wire::kMaxLookupKeys) {
    const Keys some = keys.subspan(first, std::min(wire::kMaxLookupKeys, keys.size() - first));
    const auto replies = ask_presence<wire::Peek>(peers, space, some, deadline);
    for (size_t node = 0; node < peers.size(); ++node) {
      if (!replies[node]) continue;
      holdings[node].resize(keys.size());
      for (size_t i = 0; i < some.size(); ++i) {
        holdings[node][first + i] = replies[node]->statuses[i] == Status::kOk;
      }
    }
  }
  return holdings;
}

}  // namespace ctxmem
