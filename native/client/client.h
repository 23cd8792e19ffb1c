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
    call->run(cluster, [&] { transfers_.enqueue(call, width_of(*call) - 1); });
    call->wait_until(Steady::time_point::max());
  }

  void submit(const std::shared_ptr<Call>& call) {
    const bool lookup = dynamic_cast<LookupCall*>(call.get()) != nullptr;
    if (!(lookup ? lookups_ : transfers_).enqueue(call, width_of(*call))) call->run(cluster);
  }

  // Shares or registers memory now, so that no transfer has to.
  void announce(Bytes memory) {
    const auto forever = Steady::time_point::max();
    if (cluster.transport() == Transport::kAuto) return;
    const auto peers = cluster.peers(forever);
    for (const Peer& peer : *peers) {
      if (peer.pool->view().transport == Transport::kTcp) continue;
      peer.pool->with_connection(forever, [&](Connection& connection) {
        for (size_t at = 0; at < memory.size(); at += wire::kMaxRegionBytes) {
          connection.reaches(address_of(&memory[at]));
        }
      });
    }
  }

  ClusterClient cluster;
  const std::shared_ptr<ReadAhead> read_ahead;
  const std::shared_ptr<InflightPuts> inflight_puts = std::make_shared<InflightPuts>();
  Durability durability;
  const std::shared_ptr<Outcomes> looked_up = std::make_shared<Outcomes>();
  const std::shared_ptr<Outcomes> got = std::make_shared<Outcomes>();
  const std::shared_ptr<Outcomes> put = std::make_shared<Outcomes>();

 private:
  size_t width_of(const Call& call) { return std::min(call.width(), cluster.parallelism()); }

  // Two thread pools, so that a lookup never waits behind a transfer.
  ThreadPool lookups_{cluster};
  ThreadPool transfers_{cluster};
};

}  // namespace ctxmem
