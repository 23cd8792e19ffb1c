#pragma once

#include <condition_variable>
#include <thread>

#include "client/route.h"

namespace ctxmem {

// A client's connections to one node, and the one place where a failure becomes a miss.
// Thread-safe.
//
// While the node is down, a background thread tries to reconnect. Calls wait for an attempt only
// if the last one failed at once (a refused port), so an outage costs one timeout at most.
class ConnectionPool {
 public:
  struct View {
    bool tried = false;
    bool up = false;
    // Of the last attempt, if it failed.
    std::string failure;
    bool denied = false;
    // As last seen.
    uint64_t boot_id = 0;
    wire::Members members;
    Transport transport = Transport::kAuto;
    size_t connections = 1;
  };

  // `changed` runs, on any thread and under the pool's lock, when the view may have changed.
  ConnectionPool(wire::Endpoint endpoint, ClientContext& context, std::function<void()> changed);
  ConnectionPool(const ConnectionPool&) = delete;
  ConnectionPool& operator=(const ConnectionPool&) = delete;
  ~ConnectionPool();

  // Lends `work` a connection. kOk if it ran to its end; else kUnavailable or kDeadline.
  Status with_connection(Steady::time_point deadline, const std::function<void(Connection&)>& work,
                         bool may_wait = true);

  // Has the node count these lookups: within a second, or when it is back.
  void report(const OutcomeCounts& counts);

  View view();
  const wire::Endpoint& endpoint() const { return endpoint_; }
  // While other nodes serve, calls wait only a moment for this one to come back.
  void set_dispensable(bool dispensable) { dispensable_ = dispensable; }
  // So that many pools can end at once.
  void begin_closing();

 private:
  using Lock = std::unique_lock<std::mutex>;

  std::shared_ptr<Route> current_route(Lock& lock, Steady::time_point deadline);
  void lose(const std::shared_ptr<Route>& route, const Broken& why);
  void maintain();
  void reconnect(Lock& lock);
  void check_connections(Lock& lock);
  void refresh_members(Lock& lock);
  void report_outcomes(Lock& lock);

  const wire::Endpoint endpoint_;
  ClientContext& context_;
  const std::function<void()> on_change_;
  std::atomic<bool> dispensable_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::shared_ptr<Route> route_;  // null while the node is down
  std::vector<std::unique_ptr<Connection>> idle_;
  View view_;
  OutcomeCounts unreported_;
  uint64_t attempts_begun_ = 0;
  uint64_t attempts_ended_ = 0;
  bool worth_waiting_ = true;
  bool wanted_ = false;   // a call asks for an attempt now
  bool suspect_ = false;  // a call ran into its deadline
  bool closing_ = false;
  std::thread maintenance_thread_;
};

}  // namespace ctxmem
