#include "client/connection_pool.h"

namespace ctxmem {
namespace {

constexpr size_t kMaxIdleConnections = 32;
constexpr Millis kRetryPause{200};
constexpr Millis kMaintenancePause{1000};
constexpr Millis kQuickFailure{50};
constexpr Millis kLastReportTimeout{200};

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
  const Lock lock(mutex_);
  closing_ = true;
  worth_waiting_ = false;
  changed_.notify_all();
}

Status ConnectionPool::with_connection(Steady::time_point deadline,
                                       const std::function<void(Connection&)>& work,
                                       bool may_wait) {
  const Timeouts timeouts{context_.settings.timeout, deadline};
  // The second round is for a node that has restarted since the last call.
  for (int round = 0; round < 2; ++round) {
    Lock lock(mutex_);
    const std::shared_ptr<Route> route = may_wait ? current_route(lock, deadline) : route_;
    if (!route) break;
    std::unique_ptr<Connection> connection;
    if (!idle_.empty()) {
      connection = std::move(idle_.back());
      idle_.pop_back();
    }
    lock.unlock();
    bool started = false;
    try {
      if (connection && connection->socket().readable()) throw Broken("connection closed");
      if (!connection) connection = route->open_connection(timeouts);
      connection->socket().timeouts = timeouts;
      started = true;
      work(*connection);
      lock.lock();
      if (route == route_ && idle_.size() < kMaxIdleConnections)
        idle_.push_back(std::move(connection));
      lock.unlock();
      return Status::kOk;
    } catch (const OutOfTime&) {
      lock.lock();
      suspect_ = true;
      changed_.notify_all();
      lock.unlock();
      return Status::kDeadline;
    } catch (const Refusal& refusal) {
      // A full node still serves the connections that we have.
      if (!started && refusal.code() == Refusal::kLimit) {
        context_.stats.journal.write(Journal::kWarning, refusal.what());
      } else {
        lose(route, refusal);
      }
      break;
    } catch (const Broken& error) {
      lose(route, error);
      if (started) break;
    } catch (const std::exception& error) {  // this process is out of memory or descriptors
      context_.stats.journal.write(Journal::kWarning, error.what());
      break;
    }
  }
  return Status::kUnavailable;
}

std::shared_ptr<Route> ConnectionPool::current_route(Lock& lock, Steady::time_point deadline) {
  if (route_ || !worth_waiting_) return route_;
  const uint64_t fresh = attempts_begun_ + 1;
  wanted_ = true;
  changed_.notify_all();
  const auto stall = Steady::now() + (dispensable_ ? kQuickFailure : context_.settings.timeout);
  const auto settled = [&] { return route_ || !worth_waiting_ || attempts_ended_ >= fresh; };
  if (!changed_.wait_until(lock, std::min(deadline, stall), settled)) worth_waiting_ = false;
  return route_;
}

void ConnectionPool::lose(const std::shared_ptr<Route>& route, const Broken& why) {
  std::vector<std::unique_ptr<Connection>> spent;
  const Lock lock(mutex_);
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
  Lock lock(mutex_);
  while (!closing_) {
    if (!route_) reconnect(lock);
    if (!route_) {
      changed_.wait_for(lock, kRetryPause, [&] { return closing_ || wanted_; });
      continue;
    }
    changed_.wait_for(lock, kMaintenancePause, [&] { return closing_ || suspect_ || !route_; });
    if (route_ && !closing_) check_connections(lock);
    if (route_ && !closing_ && !view_.members.all.empty()) refresh_members(lock);
    if (!closing_) report_outcomes(lock);
  }
  report_outcomes(lock);
}

void ConnectionPool::reconnect(Lock& lock) {
  wanted_ = suspect_ = false;
  ++attempts_begun_;
  lock.unlock();
  const auto began = Steady::now();
  std::shared_ptr<Route> route;
  std::string failure;
  bool denied = false;
  try {
    route = Address::try_each(endpoint_.host, endpoint_.port, [&](const Address& address) {
      return std::make_shared<Route>(address, endpoint_.host, context_);
    });
  } catch (const std::exception& error) {
    const auto* refusal = dynamic_cast<const Refusal*>(&error);
    denied = refusal != nullptr && refusal->code() == Refusal::kDenied;
    failure = endpoint_.text() + ": " + error.what();
  }
  lock.lock();
  const bool news = route || !view_.tried;
  if (route) {
    context_.stats.journal.write(
        Journal::kInfo, "connected to " + endpoint_.text() + " over " + route->explanation());
    view_.boot_id = route->welcome().boot_id;
    view_.members = route->welcome().members;
    view_.transport = route->transport();
    view_.connections =
        std::clamp<size_t>(route->welcome().connections, 1, 2 * size_t{usable_cores()});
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
  if (news) on_change_();
}

// Checks on a node that a deadline has cast doubt on, and lets it unmap freed buffers.
void ConnectionPool::check_connections(Lock& lock) {
  const std::shared_ptr<Route> route = route_;
  const bool suspect = std::exchange(suspect_, false);
  try {
    for (const auto& connection : idle_) {
      // The mapping of a dead node's arena would keep all of its memory allocated.
      if (connection->maps_arena() && connection->socket().readable()) {
        throw Broken("connection closed");
      }
      connection->socket().timeouts = {Millis(0)};  // an idle socket has room, and we hold the lock
      connection->drop_dead_regions();
    }
    lock.unlock();
    if (suspect) route->open_connection({context_.settings.timeout});
  } catch (const Broken& error) {
    if (lock) lock.unlock();
    lose(route, error);
  }
  lock.lock();
}

// It also finds a node that has frozen, mostly before a call does.
void ConnectionPool::refresh_members(Lock& lock) {
  lock.unlock();
  std::optional<wire::Members> members;
  with_connection(
      Steady::time_point::max(),
      [&](Connection& connection) { members = connection.ask<wire::Members>(wire::Roster{}); },
      false);
  lock.lock();
  if (!members || *members == view_.members) return;
  view_.members = *members;
  on_change_();
}

void ConnectionPool::report(const OutcomeCounts& counts) {
  const Lock lock(mutex_);
  unreported_ += counts;
}

// What a failure may have lost is not sent again, so nothing counts twice.
void ConnectionPool::report_outcomes(Lock& lock) {
  if (!route_ || unreported_ == OutcomeCounts{}) return;
  const wire::OutcomeReport report{std::exchange(unreported_, {})};
  const auto deadline = closing_ ? Steady::now() + kLastReportTimeout : Steady::time_point::max();
  lock.unlock();
  with_connection(
      deadline, [&](Connection& connection) { connection.ask<wire::Done>(report); }, false);
  lock.lock();
}

ConnectionPool::View ConnectionPool::view() {
  const Lock lock(mutex_);
  return view_;
}

}  // namespace ctxmem
