#include "client/call.h"

namespace ctxmem {
namespace {

// A window bounds what is pinned on the node, and what a timeout has to remap.
constexpr size_t kWindowBytes = 8 * kMiB;
// Less is not worth another lane.
constexpr size_t kLeastWindowBytes = kMiB;
// Each range can become three segments, and a frame holds 4 MiB.
constexpr size_t kWindowRanges = 32768;

}  // namespace

Call::Call(Target target)
    : target_(std::move(target)),
      statuses_(target_.keys.size(), kPending),
      sizes_(target_.keys.size()),
      done_(target_.keys.empty()) {}

void Call::run(Link& link, const std::function<void()>& entered) {
  std::unique_lock lock(mutex_);
  if (done_) return;
  ++runners_;
  lock.unlock();
  if (entered) entered();
  bool had_lane = false;
  const auto work = [&](Lane& lane) {
    had_lane = true;
    drain(lane);
  };
  const Status outcome = going() ? link.with_lane(target_.deadline, work) : Status::kOk;
  if (outcome != Status::kOk && had_lane) stop(outcome);
  lock.lock();
  if (--runners_ == 0) finish(outcome == Status::kOk ? Status::kUnavailable : outcome);
}

bool Call::going() {
  if (Steady::now() >= target_.deadline) stop(Status::kDeadline);
  return stopped_ == Status::kOk;
}

void Call::stop(Status why) {
  Status running = Status::kOk;
  stopped_.compare_exchange_strong(running, why);
}

void Call::cancel() {
  stop(Status::kCancelled);
  const std::lock_guard lock(mutex_);
  if (runners_ == 0 && !done_) finish(Status::kCancelled);
}

void Call::finish(Status for_the_rest) {
  stop(for_the_rest);
  std::ranges::replace(statuses_, kPending, stopped_.load());
  for (size_t i = 0; i < sizes_.size(); ++i) {
    if (statuses_[i] != Status::kOk) sizes_[i] = 0;
  }
  done_ = true;
  finished_.notify_all();
}

bool Call::wait_until(Steady::time_point limit) {
  std::unique_lock lock(mutex_);
  const auto done = [&] { return done_; };
  if (finished_.wait_until(lock, std::min(limit, target_.deadline), done)) return true;
  // It may still be queued behind other calls.
  if (!going() && runners_ == 0) finish(Status::kDeadline);
  return finished_.wait_until(lock, limit, done);
}

void LookupCall::drain(Lane& lane) {
  const auto& all = target_.keys;
  for (size_t first = 0; first < all.size() && going(); first += wire::kMaxLookupKeys) {
    const size_t count = std::min(wire::kMaxLookupKeys, all.size() - first);
    std::vector<Key> keys(&all[first], &all[first] + count);
    if (kind_ == Kind::kPrefix) {
      const size_t found =
          lane.ask<wire::Prefix>(wire::Lookup{target_.space, std::move(keys)}).count;
      expect_of_node(found <= count);
      std::fill_n(&statuses_[first], found, Status::kOk);
      if (found < count) stop(Status::kMissing);
    } else {
      const auto reply =
          kind_ == Kind::kPeek
              ? lane.ask<wire::Presence>(wire::Peek{target_.space, std::move(keys)})
              : lane.ask<wire::Presence>(wire::Exists{target_.space, std::move(keys)});
      expect_of_node(reply.statuses.size() == count);
      std::ranges::copy(reply.statuses, &statuses_[first]);
    }
  }
}

void SteerCall::drain(Lane& lane) {
  const auto reply = lane.ask<wire::Steered>(request_);
  statuses_[0] = reply.status;
  sizes_[0] = reply.blocks;
}

size_t Transfer::width() const {
  const size_t blocks = target_.keys.size();
  return std::max<size_t>(1, std::min(blocks, blocks * target_.block_bytes / kLeastWindowBytes));
}

size_t Transfer::blocks_per_window(const Lane& lane) const {
  // A small batch is still spread over the lanes.
  const size_t share =
      target_.keys.size() * target_.block_bytes / std::max<size_t>(1, lane.welcome().lanes);
  const size_t bytes = std::clamp(share, kLeastWindowBytes, kWindowBytes);
  const size_t blocks = width() == 1 ? target_.keys.size() : bytes / target_.block_bytes;
  return std::max<size_t>(
      1, std::min({blocks, wire::kMaxTransferKeys, kWindowRanges / layout_.parts.size()}));
}

std::vector<Key> Transfer::keys(size_t first, size_t count) const {
  return {&target_.keys[first], &target_.keys[first] + count};
}

void GetCall::drain(Lane& lane) {
  const size_t window = blocks_per_window(lane);
  for (size_t first = 0, end = 0; going();) {
    if (first == end) {
      first = next_.fetch_add(window);
      if (first >= statuses_.size()) return;
      end = std::min(first + window, statuses_.size());
    }
    const uint32_t patience_ms = impatient_ ? 0 : lane.patience_ms();
    const wire::Blocks reply =
        lane.get({target_.space, patience_ms, keys(first, end - first), {}, span_}, layout_, first);
    std::ranges::copy(reply.statuses, &statuses_[first]);
    std::ranges::copy(reply.sizes, &sizes_[first]);
    first += reply.statuses.size();
    if (std::ranges::count(reply.statuses, Status::kBusy) > 0) impatient_ = true;
  }
}

PutCall::PutCall(Target target, Layout layout, Options options, Durability& durability)
    : Transfer(std::move(target), std::move(layout)),
      options_(std::move(options)),
      durability_(durability) {
  sizes_ = std::move(options_.sizes);
  sizes_.resize(target_.keys.size(), target_.block_bytes);
}

wire::Put PutCall::request(Lane& lane, size_t first, size_t count) const {
  wire::Put put{target_.space,
                lane.patience_ms(),
                options_.label,
                options_.chain,
                {},
                keys(first, count),
                {&sizes_[first], &sizes_[first] + count}};
  const auto parent = first > 0 ? target_.keys[first - 1] : options_.parent;
  if (options_.chain && parent) put.parent = {*parent};
  return put;
}

void PutCall::drain(Lane& lane) {
  const size_t window = blocks_per_window(lane);
  for (;;) {
    std::unique_lock turn(in_order_);
    const size_t first = next_;
    if (first == statuses_.size() || !going()) return;
    const size_t count = std::min(window, statuses_.size() - first);
    wire::PutState state;
    try {
      state = lane.ask<wire::PutState>(request(lane, first, count));
    } catch (const Broken&) {
      // Before the turn passes, or each lane would pay its own timeout, one after the other.
      if (going()) stop(Status::kUnavailable);
      throw;
    }
    expect_of_node(state.statuses.size() <= count);
    next_ += state.statuses.size();
    if (std::ranges::count(state.statuses, Status::kBusy) > 0) stop(Status::kBusy);
    turn.unlock();

    if (std::ranges::count(state.statuses, Status::kWanted) > 0) {
      state = lane.fill(state, std::span(sizes_).subspan(first), layout_, first);
    }
    if (std::ranges::count(state.statuses, Status::kOk) > 0) {
      durability_.note_put(lane.welcome().boot_id, state.receipt);
    }
    std::ranges::copy(state.statuses, &statuses_[first]);
  }
}

}  // namespace ctxmem
