#pragma once

#include <thread>

#include "client/route.h"

namespace ctxmem {

// A client's connections to one node, and the one place where a failure becomes a miss.
// Thread-safe.
//
// The pool opens a connection whenever all are in use, and closes all but one once they have been
// idle for a few seconds. If the node refuses one, the call waits for one of the pool's own.
//
// While the node is down, a background thread tries to reconnect. Calls wait for an attempt only
// if the last one failed at once (a refused port), so an outage costs one timeout at most.
class ConnectionPool {
 public:
  struct View {
    bool tried = false;
    bool up = false;
    // These two describe the last attempt to connect, if it failed.
    std::string failure;
    bool denied = false;
    // The rest is from the last time that the node answered.
    uint64_t boot_id = 0;
    bool extended = false;
    wire::Members members;
    Transport transport = Transport::kAuto;
    size_t connections = 1;
  };

  enum class Need : uint8_t {
    kRequired,  // The caller waits for the node to come back, or to have room.
    kOptional,  // The caller does without a connection unless one can be had at once.
  };

  // `changed` runs, on any thread and under the pool's lock, when the view may have changed.
  ConnectionPool(wire::Endpoint endpoint, ClientContext& context, std::function<void()> changed);
  ConnectionPool(const ConnectionPool&) = delete;
  ConnectionPool& operator=(const ConnectionPool&) = delete;
  ~ConnectionPool();

  // Lends `work` a connection. Returns kOk if it ran to its end, and else kUnavailable or
  // kDeadline. If the node evicts the connection between two requests, or its RDMA link fails,
  // `work` runs again on another one, so it must keep track of what it has done.
  Status with_connection(Steady::time_point deadline, const std::function<void(Connection&)>& work,
                         Need need = Need::kRequired) EXCLUDES(mutex_);

  // Has the node count these lookups, within a second or when it is back.
  void report(const OutcomeCounts& counts);

  // Null while the node is down.
  std::shared_ptr<Route> route();
  // Has the route look for better links at once. It may take as long as a connection does.
  void improve_route();

  View view();
  const wire::Endpoint& endpoint() const { return endpoint_; }
  // While other nodes serve, calls wait only a moment for this one to come back.
  void set_dispensable(bool dispensable) { dispensable_ = dispensable; }
  // Starts to close without waiting, so that many pools can close at the same time.
  void begin_closing();

 private:
  struct Idle {
    std::unique_ptr<Connection> connection;
    Steady::time_point since;
  };
  // One use of a connection. It counts in lent_ from borrow() to give_back().
  struct Loan {
    std::shared_ptr<Route> route;            // null if no connection can be had
    std::unique_ptr<Connection> connection;  // null if the borrower is to open one
    bool spare = false;                      // the kind that it is to open
  };
  enum class Attempt : uint8_t {
    kDone,
    kRefused,
    kEvicted,
    kLinkFailed,
    kStale,  // The route was lost before `work` ran.
    kFailed,
    kOutOfTime
  };

  Loan borrow(Steady::time_point began, Steady::time_point deadline, Need need);
  Attempt use(Loan& loan, Steady::time_point deadline, const std::function<void(Connection&)>& work,
              Need& need);
  void give_back(Loan loan, Attempt outcome);
  void note_transport() REQUIRES(mutex_);
  void wait_for_route(Steady::time_point deadline) REQUIRES(mutex_);
  void lose(const std::shared_ptr<Route>& route, const Broken& why) EXCLUDES(mutex_);

  void maintain();
  // Returns false once the pool is closing.
  bool pause(Millis longest);
  std::shared_ptr<Route> open_route();
  void reconnect();
  void check_connections(const std::shared_ptr<Route>& route);
  void tidy_idle(std::vector<Idle>& closed) REQUIRES(mutex_);
  void refresh_members();
  void report_outcomes();

  const wire::Endpoint endpoint_;
  ClientContext& context_;
  const std::function<void()> on_change_;
  std::atomic<bool> dispensable_ = false;

  Mutex mutex_;
  CondVar changed_;
  CondVar given_back_;
  std::shared_ptr<Route> route_ GUARDED_BY(mutex_);  // null while the node is down
  // Calls take from the back. Spare connections lie before the others, so they are the ones that
  // stay unused and are closed.
  std::vector<Idle> idle_ GUARDED_BY(mutex_);
  size_t lent_ GUARDED_BY(mutex_) = 0;
  // After a refusal, the pool does not ask for that kind of connection before these times.
  Steady::time_point next_spare_ GUARDED_BY(mutex_);
  Steady::time_point next_main_ GUARDED_BY(mutex_);
  // When the node first refused a needed connection, if no call has succeeded since.
  std::optional<Steady::time_point> refused_since_ GUARDED_BY(mutex_);
  std::string last_refusal_ GUARDED_BY(mutex_);
  View view_ GUARDED_BY(mutex_);
  OutcomeCounts unreported_ GUARDED_BY(mutex_);
  uint64_t attempts_begun_ GUARDED_BY(mutex_) = 0;
  uint64_t attempts_ended_ GUARDED_BY(mutex_) = 0;
  bool worth_waiting_ GUARDED_BY(mutex_) = true;  // whether calls wait for the next attempt
  bool wanted_ GUARDED_BY(mutex_) = false;        // A call asks for an attempt now.
  bool suspect_ GUARDED_BY(mutex_) = false;       // A call ran into its deadline.
  bool closing_ GUARDED_BY(mutex_) = false;
  std::thread maintenance_thread_;
};

}  // namespace ctxmem
