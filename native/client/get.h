#pragma once

#include "client/queries.h"

namespace ctxmem {

// With several nodes it first asks who has what, since the lookup may have been another process's.
// It reads from those that have the most, in turn, and what one fails to give from the next.
class GetCall final : public Transfer {
 public:
  // Gets the target's `block_bytes` of each block, from `offset` on.
  GetCall(Target target, Layout layout, uint32_t offset)
      : Transfer(std::move(target), std::move(layout)), span_{offset, target_.block_bytes} {}

 private:
  void plan(ClusterClient& cluster) override;
  void plan_again(ClusterClient& cluster, const std::deque<NodeBatch>& ended) override;
  void transfer(NodeBatch& batch, Connection& connection) override;
  // A pool must not outlive its client, as a finished call may.
  void finishing() override { peers_.reset(); }
  void assign(size_t window);

  wire::Span span_;
  std::shared_ptr<const Peers> peers_;
  PresenceByNode untried_;
  // Once a tier has been too slow, further windows take only what is at hand.
  std::atomic<bool> skip_cold_ = false;
};

}  // namespace ctxmem
