#pragma once

#include <future>

#include "client/call.h"
#include "client/prefix_copier.h"

namespace ctxmem {

// Records which nodes each running put goes to, by its last key. A put that continues one of them
// goes to the same nodes, since they may not know its parent yet. Thread-safe.
class InflightPuts {
 public:
  using Pools = std::vector<std::weak_ptr<ConnectionPool>>;
  using Name = std::pair<std::string, Key>;

  void begin(const Name& name, std::shared_future<Pools> pools);
  void end(const Name& name);
  std::optional<std::shared_future<Pools>> find(const Name& name);

 private:
  Mutex mutex_;
  std::map<Name, std::shared_future<Pools>> under_way_ GUARDED_BY(mutex_);
};

// Stores blocks. A block is ok once any of its replicas is stored.
class PutCall final : public Transfer {
 public:
  struct Options {
    Label label;
    bool chain;
    std::optional<Key> parent;
    std::vector<uint32_t> sizes;  // empty: whole blocks
    size_t replicas = 1;
  };

  PutCall(Target target, Layout layout, Options options, Durability& durability,
          std::shared_ptr<InflightPuts> inflight_puts);

 private:
  void plan(ClusterClient& cluster) override;
  void plan_again(ClusterClient& cluster, const std::deque<NodeBatch>& ended) override;
  void transfer(NodeBatch& batch, Connection& connection, GpuWorker* gpu) override;
  void finishing() override;
  InflightPuts::Pools wait_for_parent_put(Millis timeout);
  std::optional<ChainLocation> cached_location(ClusterClient& cluster, const Peers& peers);
  std::optional<ChainLocation> search(ClusterClient& cluster, const Peers& peers);
  InflightPuts::Pools follow(const ChainLocation& location, const Peers& peers);
  InflightPuts::Pools place(const Peers& peers);
  InflightPuts::Pools place_chain(const Peers& peers);
  void place_unrelated(const Peers& peers);
  struct Window {
    size_t first = 0;
    std::vector<Bytes> packed = {};  // its blocks in the connection's scratch region, if packed
    wire::PutState state = {};
  };
  std::optional<Window> reserve_window(NodeBatch& batch, Connection& connection, GpuWorker* gpu);
  wire::PutState fill(const Window& window, Connection& connection, GpuWorker* gpu) const;
  wire::Put request(Connection& connection, size_t first, size_t count) const;
  void settle(size_t first, std::span<const Status> statuses);

  Options options_;
  Durability& durability_;
  std::shared_ptr<InflightPuts> inflight_puts_;
  std::optional<std::shared_future<InflightPuts::Pools>> parent_put_;
  std::optional<std::promise<InflightPuts::Pools>> going_to_;  // until it is planned
  // If every block of this put is stored already, the next put may start a new branch, and so must
  // choose its own nodes.
  bool all_stored_ = false;
  std::vector<std::shared_ptr<ConnectionPool>> failed_;
  Mutex settling_;  // Threads that write to two replicas settle the same statuses.
};

}  // namespace ctxmem
