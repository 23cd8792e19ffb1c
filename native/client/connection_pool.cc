#include "client/connection_pool.h"

namespace ctxmem {
namespace {

constexpr size_t kMaxIdleConnections = 32;
constexpr int kMaxFailedLinks = 4;  // in one call
constexpr Millis kCloseWhenIdleFor{5000};
constexpr Millis kRetryPause{200};
constexpr Millis kMaintenancePause{1000};
constexpr Millis kQuickFailure{50};
constexpr Millis kLastReportTimeout{200};
constexpr Millis kPauseAfterSpareRefused{1000};
// A call waits this long for a connection of the pool's own before it insists on a new one.
constexpr Millis kWaitForOwnConnection{250};

// The pause is random, so that the clients of a full node do not all return at the same moment.
Millis pause_after_refusal() { return Millis(20 + Steady::now().time_since_epoch().count() % 61); }

}  // namespace

ConnectionPool::ConnectionPool(wire::Endpoint endpoint, ClientContext& context,
                               std::function<void()> changed)
    : endpoint_(std::move(endpoint)),
      context_(context),
      on_change_(std::move(changed)),
      maintenance_thread_(background_thread("ctxmem-pool", [this] { maintain(); })) {}

ConnectionPool::~ConnectionPool() {
  begin_closing();
  maintenance_thread_.join();
}

void ConnectionPool::begin_closing() {
  const MutexLock lock(mutex_);
  closing_ = true;
  worth_waiting_ = false;
  changed_.notify_all();
  given_back_.notify_all();
}

Status ConnectionPool::with_connection(Steady::time_point deadline,
                                       const std::function<void(Connection&)>& work, Need need) {
  const auto began = Steady::now();
  // One stale route is forgiven, for a node that has restarted since the last call.
  for (int stale = 0, failed_links = 0; stale < 2 && failed_links < kMaxFailedLinks;) {
    Loan loan = borrow(began, deadline, need);
    if (!loan.route) break;
    const Attempt outcome = use(loan, deadline, work, need);
    give_back(std::move(loan), outcome);
    if (outcome == Attempt::kDone) return Status::kOk;
    if (outcome == Attempt::kOutOfTime) return Status::kDeadline;
    if (outcome == Attempt::kFailed) break;
    if (outcome == Attempt::kStale) ++stale;
    if (outcome == Attempt::kLinkFailed) ++failed_links;
  }
  return Status::kUnavailable;
}

// A connection that is in use comes back or fails within its own timeout, so a call waits for as
// long as there is one. With none, a full node costs one timeout, as a node that is down does.
ConnectionPool::Loan ConnectionPool::borrow(Steady::time_point began, Steady::time_point deadline,
                                            Need need) {
  const bool required = need == Need::kRequired;
  std::vector<Idle> closed;
  const MutexLock lock(mutex_);
  for (;;) {
    if (required) wait_for_route(deadline);
    if (!route_) return {};
    for (; !idle_.empty() && !route_->is_best(*idle_.back().connection); idle_.pop_back()) {
      closed.push_back(std::move(idle_.back()));
    }
    if (!idle_.empty()) {
      Loan loan{route_, std::move(idle_.back().connection)};
      idle_.pop_back();
      ++lent_;
      return loan;
    }
    const auto now = Steady::now();
    const bool spare = !required || (lent_ > 0 && now < began + kWaitForOwnConnection);
    if (now >= (spare ? next_spare_ : next_main_)) {
      ++lent_;
      return {route_, nullptr, spare};
    }
    const bool hopeless =
        lent_ == 0 && refused_since_ && now >= *refused_since_ + context_.settings.timeout;
    if (required && hopeless) {
      context_.stats.journal.write(Journal::kWarning, "calls miss, since " + endpoint_.text() +
                                                          " gives no connection: " + last_refusal_);
    }
    if (!required || hopeless || closing_ || now >= deadline) return {};
    const auto next_try = spare ? began + kWaitForOwnConnection : next_main_;
    given_back_.wait_until(mutex_, std::min(deadline, next_try));
  }
}

ConnectionPool::Attempt ConnectionPool::use(Loan& loan, Steady::time_point deadline,
                                            const std::function<void(Connection&)>& work,
                                            Need& need) {
  const Timeouts timeouts{context_.settings.timeout, deadline};
  const bool fresh = !loan.connection;
  bool started = false;
  try {
    if (fresh) loan.connection = loan.route->open_connection(timeouts, loan.spare);
    loan.connection->socket().timeouts = timeouts;
    if (!fresh) loan.connection->check_open();
    started = true;
    work(*loan.connection);
    return Attempt::kDone;
  } catch (const OutOfTime&) {
    return Attempt::kOutOfTime;
  } catch (const Refusal& refusal) {
    if (is_eviction(refusal)) {
      if (started) need = Need::kRequired;  // Nobody else will finish what `work` has begun.
      // Counting a new connection's eviction as a refusal bounds the number of attempts.
      return fresh ? Attempt::kRefused : Attempt::kEvicted;
    }
    // The next connection proves its link first, and so finds out whether the fault is lasting.
    if (started && is_path_failure(refusal) && loan.connection->link()) {
      need = Need::kRequired;
      return Attempt::kLinkFailed;
    }
    if (!started && refusal.code() == Refusal::kLimit) {
      const MutexLock lock(mutex_);
      last_refusal_ = refusal.what();
      return Attempt::kRefused;
    }
    lose(loan.route, refusal);
    return Attempt::kFailed;
  } catch (const Broken& error) {
    lose(loan.route, error);
    return started ? Attempt::kFailed : Attempt::kStale;
  } catch (const std::exception& error) {  // This process is out of memory or descriptors.
    context_.stats.journal.write(Journal::kWarning, error.what());
    return Attempt::kFailed;
  }
}

// A connection that is not kept closes with `loan`, after the lock is released.
void ConnectionPool::give_back(Loan loan, Attempt outcome) {
  const auto now = Steady::now();
  std::vector<Idle> closed;
  const MutexLock lock(mutex_);
  --lent_;
  given_back_.notify_all();
  note_transport();
  if (outcome == Attempt::kDone) {
    refused_since_.reset();
    if (loan.route != route_ || idle_.size() >= kMaxIdleConnections) return;
    const auto is_spare = [](const Idle& idle) { return idle.connection->spare(); };
    const auto place =
        loan.connection->spare() ? std::ranges::find_if_not(idle_, is_spare) : idle_.end();
    idle_.insert(place, {std::move(loan.connection), now});
  } else if (outcome == Attempt::kRefused) {
    next_spare_ = now + kPauseAfterSpareRefused;
    if (loan.spare) return;
    next_main_ = now + pause_after_refusal();
    refused_since_ = refused_since_.value_or(now);
  } else if (outcome == Attempt::kLinkFailed) {
    const auto others = [&](const Idle& idle) {
      return idle.connection->link() != loan.connection->link();
    };
    const auto same_link = std::ranges::stable_partition(idle_, others);
    std::ranges::move(same_link, std::back_inserter(closed));
    idle_.erase(same_link.begin(), same_link.end());
  } else if (outcome == Attempt::kOutOfTime) {
    suspect_ = true;
    changed_.notify_all();
  }
}

void ConnectionPool::note_transport() {
  if (!route_ || route_->transport() == view_.transport) return;
  view_.transport = route_->transport();
  on_change_();
}

void ConnectionPool::wait_for_route(Steady::time_point deadline) {
  if (route_ || !worth_waiting_) return;
  const uint64_t fresh = attempts_begun_ + 1;
  wanted_ = true;
  changed_.notify_all();
  const auto stall = Steady::now() + (dispensable_ ? kQuickFailure : context_.settings.timeout);
  for (bool in_time = true; !route_ && worth_waiting_ && attempts_ended_ < fresh;) {
    if (in_time) {
      in_time = changed_.wait_until(mutex_, std::min(deadline, stall));
    } else {
      worth_waiting_ = false;
    }
  }
}

void ConnectionPool::lose(const std::shared_ptr<Route>& route, const Broken& why) {
  std::vector<Idle> spent;
  const MutexLock lock(mutex_);
  if (route != route_) return;
  route_.reset();
  spent.swap(idle_);
  worth_waiting_ = !closing_ && dynamic_cast<const Stalled*>(&why) == nullptr;
  view_.up = false;
  view_.failure = endpoint_.text() + ": " + why.what();
  context_.stats.journal.write(Journal::kWarning, "lost the node " + endpoint_.text() + " (" +
                                                      why.what() +
                                                      "); its blocks miss until it is back");
  changed_.notify_all();
  on_change_();
}

void ConnectionPool::maintain() {
  for (;;) {
    if (!view().up) reconnect();
    std::shared_ptr<Route> route;
    {
      const MutexLock lock(mutex_);
      const bool up = route_ != nullptr;
      const auto until = Steady::now() + (up ? kMaintenancePause : kRetryPause);
      while (!closing_ && !(up ? suspect_ || !route_ : wanted_) &&
             changed_.wait_until(mutex_, until)) {
      }
      if (closing_) break;
      route = route_;
    }
    if (!route) continue;
    improve_route();
    check_connections(route);
    refresh_members();
    report_outcomes();
  }
  report_outcomes();
}

bool ConnectionPool::pause(Millis longest) {
  const auto until = Steady::now() + longest;
  const MutexLock lock(mutex_);
  while (!closing_ && changed_.wait_until(mutex_, until)) {
  }
  return !closing_;
}

// A full node is asked again for one timeout, since its connections may soon become idle.
std::shared_ptr<Route> ConnectionPool::open_route() {
  for (const auto give_up = Steady::now() + context_.settings.timeout;;) {
    try {
      return Address::try_each(endpoint_.host, endpoint_.port, [&](const Address& address) {
        return std::make_shared<Route>(address, endpoint_.host, context_);
      });
    } catch (const NodeFull&) {
      if (Steady::now() >= give_up || !pause(pause_after_refusal())) throw;
    }
  }
}

void ConnectionPool::reconnect() {
  {
    const MutexLock lock(mutex_);
    if (closing_) return;
    wanted_ = suspect_ = false;
    ++attempts_begun_;
  }
  const auto began = Steady::now();
  std::shared_ptr<Route> route;
  std::string failure;
  bool denied = false;
  try {
    route = open_route();
  } catch (const std::exception& error) {
    const auto* refusal = dynamic_cast<const Refusal*>(&error);
    denied = refusal != nullptr && refusal->code() == Refusal::kDenied;
    failure = endpoint_.text() + ": " + error.what();
  }
  const MutexLock lock(mutex_);
  const bool changed = route || !view_.tried;
  if (route) {
    context_.stats.journal.write(
        Journal::kInfo, "connected to " + endpoint_.text() + " over " + route->explanation());
    view_.boot_id = route->welcome().boot_id;
    view_.extended = route->welcome().extended;
    view_.members = route->welcome().members;
    view_.transport = route->transport();
    view_.connections =
        std::clamp<size_t>(route->welcome().connections, 1, 2 * size_t{usable_cores()});
    refused_since_.reset();
  } else if (denied && view_.tried && !view_.denied) {
    context_.stats.journal.write(Journal::kWarning, "turned away by " + failure);
  }
  view_.tried = true;
  view_.up = route != nullptr;
  view_.failure = failure;
  view_.denied = denied;
  route_ = std::move(route);
  worth_waiting_ = !closing_ && !denied && Steady::now() - began < kQuickFailure;
  ++attempts_ended_;
  changed_.notify_all();
  if (changed) on_change_();
}

void ConnectionPool::improve_route() {
  const auto current = route();
  try {
    if (current) current->improve();
  } catch (const NodeFull&) {
    return;  // The next round tries again.
  } catch (const Broken& error) {
    lose(current, error);
  }
  const MutexLock lock(mutex_);
  note_transport();
}

// Notices a node that has died, whose arena would otherwise stay mapped and so stay allocated.
// After a call has run into its deadline, it also tests whether the node still answers.
void ConnectionPool::check_connections(const std::shared_ptr<Route>& route) {
  std::vector<Idle> closed;
  try {
    bool suspect = false;
    {
      const MutexLock lock(mutex_);
      suspect = std::exchange(suspect_, false);
      tidy_idle(closed);
    }
    if (suspect) route->open_connection({context_.settings.timeout}, true);
  } catch (const NodeFull&) {
    return;  // The node has answered.
  } catch (const Broken& error) {
    lose(route, error);
  }
}

// Moves the connections that were evicted or are no longer needed to `closed`, and lets the node
// unmap the buffers that this process has freed.
void ConnectionPool::tidy_idle(std::vector<Idle>& closed) {
  const auto unused_since = Steady::now() - kCloseWhenIdleFor;
  for (auto idle = idle_.begin(); idle != idle_.end();) {
    bool keep = (idle->since > unused_since || idle + 1 == idle_.end()) &&
                route_->is_best(*idle->connection);
    try {
      // Nothing may wait under the lock, and nothing has to, since an idle socket has room.
      idle->connection->socket().timeouts = {Millis(0)};
      idle->connection->check_open();
      idle->connection->drop_dead_regions();
    } catch (const Refusal& refusal) {
      if (!is_eviction(refusal)) throw;
      keep = false;
    }
    if (!keep) closed.push_back(std::move(*idle));
    idle = keep ? idle + 1 : idle_.erase(idle);
  }
}

// Asking every second also finds a node that has frozen, mostly before a call does.
void ConnectionPool::refresh_members() {
  if (view().members.all.empty()) return;
  std::optional<wire::Members> members;
  with_connection(
      Steady::time_point::max(),
      [&](Connection& connection) { members = connection.ask<wire::Members>(wire::Roster{}); },
      Need::kOptional);
  const MutexLock lock(mutex_);
  if (!members || *members == view_.members) return;
  view_.members = *members;
  on_change_();
}

void ConnectionPool::report(const OutcomeCounts& counts) {
  const MutexLock lock(mutex_);
  unreported_ += counts;
}

// A report that may have been lost with its connection is not sent again, so nothing counts twice.
void ConnectionPool::report_outcomes() {
  auto deadline = Steady::time_point::max();
  {
    const MutexLock lock(mutex_);
    if (unreported_ == OutcomeCounts{}) return;
    if (closing_) deadline = Steady::now() + kLastReportTimeout;
  }
  wire::OutcomeReport report;
  const auto send = [&](Connection& connection) {
    {
      const MutexLock lock(mutex_);
      report.counts += std::exchange(unreported_, {});
    }
    connection.ask<wire::Done>(report);
  };
  with_connection(deadline, send, Need::kOptional);
}

std::shared_ptr<Route> ConnectionPool::route() {
  const MutexLock lock(mutex_);
  return route_;
}

ConnectionPool::View ConnectionPool::view() {
  const MutexLock lock(mutex_);
  return view_;
}

}  // namespace ctxmem
