// The calls that move no payload.
#pragma once

#include "client/call.h"

namespace ctxmem {

// Finds out which keys are stored. For a chain, it leaves its ChainLocation with the client.
class LookupCall final : public Call {
 public:
  enum class Kind : uint8_t {
    kPrefix,  // Every key from the first miss on counts as missing.
    kEach,
    kPeek,  // As kEach, but it does not count as a use of the blocks.
    // As kEach, with each block's LookupOutcome as its size. The first key that is not stored is
    // kBusy if a put is writing it.
    kSurvey,
  };

  LookupCall(Target target, Kind kind, size_t replicas = 1)
      : Call(std::move(target)), kind_(kind), replicas_(replicas) {}

 private:
  void plan(ClusterClient& cluster) override;
  void search(ClusterClient& cluster, const Peers& peers);
  bool all_at_location(ClusterClient& cluster, const Peers& peers);
  void settle(std::span<const LookupOutcome> outcomes, std::span<Status> answers, const Peer& best);
  void mark_if_awaited(const Peers& peers, size_t key);
  // Each of these returns false if no node has answered.
  bool ask_one(const Peers& peers, std::vector<Key> keys, std::span<Status> answers);
  bool ask_several(const Peers& peers, std::vector<Key> keys, std::span<Status> answers);
  bool peek(const Peers& peers, const std::vector<Key>& keys, std::span<Status> answers);

  Kind kind_;
  size_t replicas_;
};

// Acts on a session. It has one status, whose size is the number of blocks that it acted on.
class SessionCall final : public Call {
 public:
  SessionCall(wire::SessionRequest request, Steady::time_point deadline)
      : Call({{}, 0, {Key{}}, deadline}), request_(std::move(request)) {}

 private:
  void plan(ClusterClient& cluster) override;

  wire::SessionRequest request_;
};

// For each node, whether it has each key. A node that has not answered has an empty list.
using PresenceByNode = std::vector<std::vector<bool>>;
PresenceByNode peek_all(std::span<const Peer> peers, const std::string& space, Keys keys,
                        Steady::time_point deadline);

}  // namespace ctxmem
