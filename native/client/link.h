#pragma once

#include <condition_variable>
#include <thread>

#include "client/route.h"

namespace ctxmem {

// A client's lanes to its node, and the one place where a failure becomes a miss. Thread-safe.
//
// While the node is down, a background thread tries to reconnect. Calls wait for an attempt only
// if the last one failed at once (a refused port), so an outage costs one timeout at most.
class Link {
 public:
  explicit Link(ClientSettings settings);
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link();

  // Lends `work` a lane. kOk if it ran to its end; else kUnavailable or kDeadline.
  Status with_lane(Steady::time_point deadline, const std::function<void(Lane&)>& work);

  // Waits for the first attempt to connect. Empty if it worked, else the reason.
  std::string first_outcome();
  // kAuto until a node has answered.
  Transport transport();
  size_t lanes();

  Millis timeout() const { return settings_.timeout; }
  ClientLedger& ledger() { return ledger_; }

 private:
  using Lock = std::unique_lock<std::mutex>;

  std::shared_ptr<Route> current_route(Lock& lock, Steady::time_point deadline);
  void lose(const std::shared_ptr<Route>& route, const Broken& why);
  void keep();
  void reconnect(Lock& lock);
  void tend(Lock& lock);

  const ClientSettings settings_;
  ClientLedger ledger_;
  OpenDevices devices_;  // the keeper's

  std::mutex mutex_;
  std::condition_variable changed_;
  std::shared_ptr<Route> route_;  // null while the node is down
  std::vector<std::unique_ptr<Lane>> idle_;
  Transport transport_ = Transport::kAuto;
  size_t lanes_ = 1;
  std::string failure_;
  uint64_t attempts_begun_ = 0;
  uint64_t attempts_ended_ = 0;
  bool worth_waiting_ = true;
  bool wanted_ = false;   // a call asks for an attempt now
  bool suspect_ = false;  // a call ran into its deadline
  bool closing_ = false;
  std::thread keeper_;
};

}  // namespace ctxmem
