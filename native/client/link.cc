#include "client/link.h"

namespace ctxmem {
namespace {

constexpr size_t kMaxIdleLanes = 32;
constexpr Millis kRetryPause{200};
constexpr Millis kTendPause{1000};
constexpr Millis kQuickFailure{50};

}  // namespace

Link::Link(ClientSettings settings) : settings_(std::move(settings)), keeper_([this] { keep(); }) {}

Link::~Link() {
  {
    const Lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  keeper_.join();
}

Status Link::with_lane(Steady::time_point deadline, const std::function<void(Lane&)>& work) {
  const Patience patience{settings_.timeout, deadline};
  // The second round is for a node that has restarted since the last call.
  for (int round = 0; round < 2; ++round) {
    Lock lock(mutex_);
    const std::shared_ptr<Route> route = current_route(lock, deadline);
    if (!route) break;
    std::unique_ptr<Lane> lane;
    if (!idle_.empty()) {
      lane = std::move(idle_.back());
      idle_.pop_back();
    }
    lock.unlock();
    bool started = false;
    try {
      if (lane && lane->socket().readable()) throw Broken("connection closed");
      if (!lane) lane = route->open_lane(patience);
      lane->socket().patience = patience;
      started = true;
      work(*lane);
      lock.lock();
      if (route == route_ && idle_.size() < kMaxIdleLanes) idle_.push_back(std::move(lane));
      lock.unlock();
      return Status::kOk;
    } catch (const OutOfTime&) {
      lock.lock();
      suspect_ = true;
      changed_.notify_all();
      lock.unlock();
      return Status::kDeadline;
    } catch (const Refusal& refusal) {
      // A full node still serves the lanes that we have.
      if (!started && refusal.code() == Refusal::kLimit) {
        ledger_.journal.write(Journal::kWarning, refusal.what());
      } else {
        lose(route, refusal);
      }
      break;
    } catch (const Broken& error) {
      lose(route, error);
      if (started) break;
    }
  }
  return Status::kUnavailable;
}

std::shared_ptr<Route> Link::current_route(Lock& lock, Steady::time_point deadline) {
  if (route_ || !worth_waiting_) return route_;
  const uint64_t fresh = attempts_begun_ + 1;
  wanted_ = true;
  changed_.notify_all();
  const auto stall = Steady::now() + settings_.timeout;
  const auto settled = [&] { return route_ || !worth_waiting_ || attempts_ended_ >= fresh; };
  if (!changed_.wait_until(lock, std::min(deadline, stall), settled)) worth_waiting_ = false;
  return route_;
}

void Link::lose(const std::shared_ptr<Route>& route, const Broken& why) {
  std::vector<std::unique_ptr<Lane>> spent;
  const Lock lock(mutex_);
  if (route != route_) return;
  route_.reset();
  spent.swap(idle_);
  worth_waiting_ = dynamic_cast<const Stalled*>(&why) == nullptr;
  failure_ = why.what();
  ledger_.journal.write(Journal::kWarning,
                        "lost the node (" + failure_ + "); calls miss until it is back");
  changed_.notify_all();
}

void Link::keep() {
  become_background_thread("ctxmem-link");
  Lock lock(mutex_);
  while (!closing_) {
    if (!route_) reconnect(lock);
    if (!route_) {
      changed_.wait_for(lock, kRetryPause, [&] { return closing_ || wanted_; });
      continue;
    }
    changed_.wait_for(lock, kTendPause, [&] { return closing_ || suspect_ || !route_; });
    if (route_ && !closing_) tend(lock);
  }
}

void Link::reconnect(Lock& lock) {
  wanted_ = suspect_ = false;
  ++attempts_begun_;
  lock.unlock();
  const auto began = Steady::now();
  std::shared_ptr<Route> route;
  std::string outcome;
  for (const auto& [host, port] : settings_.endpoints) {
    const std::string name = host + ":" + std::to_string(port);
    try {
      route = Address::try_each(host, port, [&](const Address& address) {
        return std::make_shared<Route>(address, settings_, devices_, ledger_);
      });
      outcome = "connected to " + name + " over " + route->explanation();
      break;
    } catch (const Broken& error) {
      outcome += (outcome.empty() ? "" : "; ") + name + ": " + error.what();
    }
  }
  lock.lock();
  if (route) {
    ledger_.journal.write(Journal::kInfo, outcome);
    transport_ = route->transport();
    lanes_ = std::clamp<size_t>(route->welcome().lanes, 1, 2 * size_t{usable_cores()});
  }
  failure_ = route ? "" : outcome;
  route_ = std::move(route);
  worth_waiting_ = Steady::now() - began < kQuickFailure;
  ++attempts_ended_;
  changed_.notify_all();
}

// Checks on a node that a deadline has cast doubt on, and lets it unmap freed buffers.
void Link::tend(Lock& lock) {
  const std::shared_ptr<Route> route = route_;
  const bool suspect = std::exchange(suspect_, false);
  try {
    for (const auto& lane : idle_) {
      lane->socket().patience = {Millis(0)};  // an idle socket has room, and we hold the lock
      lane->drop_dead_regions();
    }
    lock.unlock();
    if (suspect) route->open_lane({settings_.timeout});
  } catch (const Broken& error) {
    if (lock) lock.unlock();
    lose(route, error);
  }
  lock.lock();
}

std::string Link::first_outcome() {
  Lock lock(mutex_);
  changed_.wait(lock, [&] { return attempts_ended_ > 0; });
  return failure_;
}

Transport Link::transport() {
  const Lock lock(mutex_);
  return transport_;
}

size_t Link::lanes() {
  const Lock lock(mutex_);
  return lanes_;
}

}  // namespace ctxmem
