#pragma once

#include "client/put.h"
#include "client/queries.h"
#include "client/read_ahead.h"
#include "client/thread_pool.h"

namespace ctxmem {

// The native side of ctxmem.Client. It is thread-safe, and belongs to the process that made it.
class Client {
 public:
  explicit Client(const ClientSettings& settings)
      : cluster(settings), read_ahead(std::make_shared<ReadAhead>(settings.read_ahead_bytes)) {}

  // Runs the call on this thread. A large transfer gets help from the thread pool.
  void run(const std::shared_ptr<Call>& call) {
    call->run(cluster,
              [&] { transfers_.enqueue(call, width_of(*call) - 1, ThreadPool::IfFull::kGiveUp); });
    call->wait_until(Steady::time_point::max());
  }

  void submit(const std::shared_ptr<Call>& call) {
    const bool lookup = dynamic_cast<LookupCall*>(call.get()) != nullptr;
    if (!(lookup ? lookups_ : transfers_).enqueue(call, width_of(*call), ThreadPool::IfFull::kWait))
      call->run(cluster);
  }

  // Shares or registers memory now, so that no transfer has to.
  void announce(Bytes memory) {
    for (const auto& pool : connected_pools()) {
      if (const auto route = pool->route()) route->register_memory(memory);
      if (pool->view().transport != Transport::kShm) continue;
      pool->with_connection(Steady::time_point::max(), [&](Connection& connection) {
        for (size_t at = 0; at < memory.size(); at += wire::kMaxRegionBytes) {
          connection.reaches(address_of(&memory[at]));
        }
      });
    }
  }

  // Moves the connections to the NICs that are nearest to this GPU.
  void add_gpu(const rdma::Location& gpu) {
    cluster.context().add_gpu(gpu);
    for (const auto& pool : connected_pools()) pool->improve_route();
  }

  // The path of that worker's GPU to each node. This maps their arenas, and probes the NICs.
  std::vector<GpuWorker::Path> gpu_paths(GpuWorker& worker) {
    std::vector<GpuWorker::Path> paths;
    for (const auto& pool : connected_pools()) {
      pool->with_connection(Steady::time_point::max(), [&](Connection& connection) {
        paths.push_back(worker.path(connection));
      });
    }
    return paths;
  }

  std::vector<std::shared_ptr<MappedArena>> mapped_arenas() {
    std::vector<std::shared_ptr<MappedArena>> arenas;
    for (const auto& pool : connected_pools()) {
      const auto route = pool->route();
      if (auto arena = route ? route->arena() : nullptr) arenas.push_back(std::move(arena));
    }
    return arenas;
  }

  ClusterClient cluster;
  const std::shared_ptr<ReadAhead> read_ahead;
  const std::shared_ptr<InflightPuts> inflight_puts = std::make_shared<InflightPuts>();
  Durability durability;
  const std::shared_ptr<Outcomes> looked_up = std::make_shared<Outcomes>();
  const std::shared_ptr<Outcomes> got = std::make_shared<Outcomes>();
  const std::shared_ptr<Outcomes> put = std::make_shared<Outcomes>();

 private:
  std::vector<std::shared_ptr<ConnectionPool>> connected_pools() {
    if (cluster.transport() == Transport::kAuto) return {};
    const auto peers = cluster.peers(Steady::time_point::max());
    std::vector<std::shared_ptr<ConnectionPool>> pools;
    for (const Peer& peer : *peers) {
      if (peer.pool->view().up) pools.push_back(peer.pool);
    }
    return pools;
  }
  size_t width_of(const Call& call) { return std::min(call.width(), cluster.parallelism()); }

  // Two thread pools, so that a lookup never waits behind a transfer.
  ThreadPool lookups_{cluster};
  ThreadPool transfers_{cluster};
};

}  // namespace ctxmem
