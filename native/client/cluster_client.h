#pragma once

#include <optional>

#include "client/connection_pool.h"
#include "routing/location_cache.h"

namespace ctxmem {

// A node, as a call sees it.
struct Peer {
  std::shared_ptr<ConnectionPool> pool;
  wire::Endpoint name = {};  // the same for every client, if the node is in a cluster
  wire::Endpoint backing = {};
  uint64_t name_hash = 0;
  NodeId id = 0;               // 0 while it is down
  bool first_release = false;  // whether it is up, and knows nothing of the directory
  bool behind = false;  // Whether a pool node demotes to this node. Calls prefer that pool node.
  bool others_absent = false;
};
using Peers = std::vector<Peer>;

// Keeps a connection pool for each node that the client was given, and for each member of their
// clusters. Thread-safe.
class ClusterClient {
 public:
  struct Failure {
    std::string reason;
    bool denied = false;  // whether a node refused the client's credentials
  };

  explicit ClusterClient(ClientSettings settings);
  ClusterClient(const ClusterClient&) = delete;
  ClusterClient& operator=(const ClusterClient&) = delete;
  ~ClusterClient();

  // The list is never empty, and the given nodes come first. Some nodes may be down. After the
  // start, this waits until every node has been tried once.
  std::shared_ptr<const Peers> peers(Steady::time_point deadline);
  // Waits until every node has been tried once. Returns nothing if any of them has answered.
  std::optional<Failure> first_failure();

  // This is kAuto until a node has answered, and kRdma only if every node is reached by RDMA.
  Transport transport() const { return transport_; }
  size_t parallelism() const { return connections_; }
  Millis timeout() const { return context_.settings.timeout; }
  ClientContext& context() { return context_; }
  ClientStats& stats() { return context_.stats; }

  LocationCache locations;

 private:
  void track_membership();
  void add_pool(const wire::Endpoint& endpoint);
  void adopt_members();
  void publish();

  ClientContext context_;
  std::atomic<Transport> transport_ = Transport::kAuto;
  std::atomic<size_t> connections_ = 1;

  Mutex mutex_;
  CondVar membership_changed_;
  CondVar published_;
  std::shared_ptr<const Peers> peers_ GUARDED_BY(mutex_);
  std::optional<Failure> failure_ GUARDED_BY(mutex_);
  bool stale_ GUARDED_BY(mutex_) = false;    // A pool has changed since peers_ was made.
  bool settled_ GUARDED_BY(mutex_) = false;  // Every node has been tried once.
  bool worth_waiting_ GUARDED_BY(mutex_) = true;
  bool closing_ GUARDED_BY(mutex_) = false;

  // Only the membership thread uses these. The pool of a node that has left stays in retired_ until
  // no call refers to it, so that no call has to wait for a pool's destructor.
  std::vector<std::shared_ptr<ConnectionPool>> pools_;
  size_t given_ = 0;
  std::vector<std::shared_ptr<ConnectionPool>> retired_;
  std::thread membership_thread_;
};

namespace detail {

void ask_from(std::span<const Peer> peers, size_t at, ConstBytes request,
              Steady::time_point deadline, const std::function<void(size_t, Connection&)>& receive);

}  // namespace detail

// One round trip to all nodes at once, on this thread. A reply is missing if its node failed or is
// too old for the request, or if `fits` refuses it.
template <typename Reply, typename Request, typename Fits>
std::vector<std::optional<Reply>> ask_all(std::span<const Peer> peers, const Request& request,
                                          Steady::time_point deadline, Fits fits) {
  std::vector<std::optional<Reply>> replies(peers.size());
  detail::ask_from(peers, 0, wire::encode(request), deadline,
                   [&](size_t i, Connection& connection) {
                     auto reply = wire::receive<Reply>(connection.socket());
                     expect_of_node(fits(reply));
                     replies[i] = std::move(reply);
                   });
  return replies;
}

}  // namespace ctxmem
