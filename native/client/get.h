#pragma once

#include "client/queries.h"
#include "client/read_ahead.h"

namespace ctxmem {

// Reads blocks. With several nodes it goes where a lookup has found them, and asks every node which
// it has only if that fails. It spreads the windows over the nodes that have the most blocks, and
// asks another node for the blocks that one fails to deliver.
class GetCall final : public Transfer {
 public:
  // Gets the target's `block_bytes` of each block, from `offset` on. If that is only a part of the
  // namespace's blocks, and a node says that it cannot keep them, it puts the rest in `read_ahead`.
  GetCall(Target target, Layout layout, uint32_t offset,
          std::shared_ptr<ReadAhead> read_ahead = nullptr);

 private:
  void plan(ClusterClient& cluster) override;
  void plan_again(ClusterClient& cluster, const std::deque<NodeBatch>& ended) override;
  void transfer(NodeBatch& batch, Connection& connection, GpuWorker* gpu) override;
  // A finished call may outlive its client, and a pool must not.
  void finishing() override {
    peers_.reset();
    read_ahead_.reset();
  }
  bool follow_location(ClusterClient& cluster);
  void ask_every_node();
  bool assign(size_t window);

  // These three work on the front of `blocks`, and return how many they have dealt with.
  size_t get_some(Connection& connection, Range blocks, GpuWorker* gpu);
  size_t take_read_ahead(Connection& connection, Range blocks);
  size_t read_ahead(Connection& connection, Range blocks, uint32_t offset);
  std::vector<uint64_t> versions(Connection& connection, Keys keys) const;
  ReadAhead::Source source_of(const Connection& connection) const {
    return {connection.welcome().boot_id, target_.space};
  }
  Keys keys_in(Range blocks) const {
    return Keys(target_.keys).subspan(blocks.first, blocks.end - blocks.first);
  }

  wire::Span span_;
  uint32_t block_end_ = 0;                 // the namespace's block_bytes
  std::shared_ptr<ReadAhead> read_ahead_;  // null unless this call may use it
  // The boot id of a node that has said that it is crowded. Further windows read ahead at once.
  std::atomic<uint64_t> crowded_node_ = 0;
  std::shared_ptr<const Peers> peers_;
  PresenceByNode untried_;
  PresenceByNode located_;  // what the location has promised, until every node is asked
  // Once a cold tier has been too slow, further windows take only the blocks that are in DRAM.
  std::atomic<bool> skip_cold_ = false;
};

}  // namespace ctxmem
