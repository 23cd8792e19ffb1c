#pragma once

#include "client/queries.h"

namespace ctxmem {

// Reads blocks. With several nodes it first asks which node has which block, since another process
// may have made the lookup. It spreads the windows over the nodes that have the most blocks, and
// asks another node for the blocks that one fails to deliver.
class GetCall final : public Transfer {
 public:
  // Gets the target's `block_bytes` of each block, from `offset` on.
  GetCall(Target target, Layout layout, uint32_t offset)
      : Transfer(std::move(target), std::move(layout)), span_{offset, target_.block_bytes} {}

 private:
  void plan(ClusterClient& cluster) override;
  void plan_again(ClusterClient& cluster, const std::deque<NodeBatch>& ended) override;
  void transfer(NodeBatch& batch, Connection& connection) override;
  // A finished call may outlive its client, and a pool must not.
  void finishing() override { peers_.reset(); }
  void assign(size_t window);

  wire::Span span_;
  std::shared_ptr<const Peers> peers_;
  PresenceByNode untried_;
  // Once a cold tier has been too slow, further windows take only the blocks that are in DRAM.
  std::atomic<bool> skip_cold_ = false;
};

}  // namespace ctxmem
