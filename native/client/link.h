#pragma once

#include <condition_variable>
#include <thread>

#include "client/route.h"

namespace ctxmem {

// A client's lanes to one node, and the one place where a failure becomes a miss. Thread-safe.
//
// While the node is down, a background thread tries to reconnect. Calls wait for an attempt only
// if the last one failed at once (a refused port), so an outage costs one timeout at most.
class Link {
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
    size_t lanes = 1;
  };

  // `changed` runs, on any thread and under the link's lock, when the view may have changed.
  Link(wire::Endpoint endpoint, ClientCommons& commons, std::function<void()> changed);
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link();

  // Lends `work` a lane. kOk if it ran to its end; else kUnavailable or kDeadline.
  Status with_lane(Steady::time_point deadline, const std::function<void(Lane&)>& work,
                   bool may_wait = true);

  // Has the node count these lookups: within a second, or when it is back.
  void report(const OutcomeCounts& counts);

  View view();
  const wire::Endpoint& endpoint() const { return endpoint_; }
  // While other nodes serve, calls wait only a moment for this one to come back.
  void set_dispensable(bool dispensable) { dispensable_ = dispensable; }
  // So that many links can end at once.
  void begin_closing();

 private:
  using Lock = std::unique_lock<std::mutex>;

  std::shared_ptr<Route> current_route(Lock& lock, Steady::time_point deadline);
  void lose(const std::shared_ptr<Route>& route, const Broken& why);
  void keep();
  void reconnect(Lock& lock);
  void tend(Lock& lock);
  void refresh_members(Lock& lock);
  void report_outcomes(Lock& lock);

  const wire::Endpoint endpoint_;
  ClientCommons& commons_;
  const std::function<void()> on_change_;
  std::atomic<bool> dispensable_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::shared_ptr<Route> route_;  // null while the node is down
  std::vector<std::unique_ptr<Lane>> idle_;
  View view_;
  OutcomeCounts unreported_;
  uint64_t attempts_begun_ = 0;
  uint64_t attempts_ended_ = 0;
  bool worth_waiting_ = true;
  bool wanted_ = false;   // a call asks for an attempt now
  bool suspect_ = false;  // a call ran into its deadline
  bool closing_ = false;
  std::thread keeper_;
};

}  // namespace ctxmem
