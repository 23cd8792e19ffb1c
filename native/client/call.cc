#include "client/call.h"

namespace ctxmem {
namespace {

// A window bounds what is pinned on the node, and what a timeout has to remap.
constexpr size_t kWindowBytes = 8 * kMiB;
// A smaller window is not worth another connection.
constexpr size_t kLeastWindowBytes = kMiB;
// Each range can become three remote ranges, and a frame holds 4 MiB.
constexpr size_t kWindowRanges = 32768;

}  // namespace

Call::Call(Target target)
    : target_(std::move(target)),
      statuses_(target_.keys.size(), kPending),
      sizes_(target_.keys.size()),
      done_(target_.keys.empty()) {}

void Call::NodeBatch::add(Range blocks) {
  const MutexLock lock(mutex);
  if (!ranges.empty() && ranges.back().end == blocks.first) {
    ranges.back().end = blocks.end;
  } else {
    ranges.push_back(blocks);
  }
}

void Call::NodeBatch::put_back(Range blocks) {
  const MutexLock lock(mutex);
  if (blocks.first == blocks.end) return;
  ranges.insert(std::ranges::upper_bound(ranges, blocks.first, {}, &Range::first), blocks);
}

bool Call::NodeBatch::empty() {
  const MutexLock lock(mutex);
  return ranges.empty();
}

void Call::NodeBatch::advance(size_t blocks) {
  ranges.front().first += blocks;
  if (ranges.front().first == ranges.front().end) ranges.pop_front();
}

Call::NodeBatch& Call::batch_for(const std::shared_ptr<ConnectionPool>& pool) {
  const auto known = std::ranges::find(batches_, pool, &NodeBatch::pool);
  return known != batches_.end() ? *known : batches_.emplace_back(pool);
}

// ConnectionPool::with_connection deals with a node's failures, so a step throws only when this
// process runs out of memory.
void Call::or_miss(const auto& step) {
  try {
    step();
  } catch (const std::exception&) {
    stop(Status::kUnavailable);
  }
}

void Call::run(ClusterClient& cluster, const std::function<void()>& entered, GpuWorker* gpu) {
  size_t arrival = 0;
  {
    const MutexLock lock(mutex_);
    if (done_ || retrying_) return;
    ++runners_;
    arrival = arrivals_++;
  }
  if (entered) entered();
  std::call_once(planned_, [&] {
    if (going()) or_miss([&] { plan(cluster); });
  });
  or_miss([&] { run_batches(arrival, gpu); });
  {
    const MutexLock lock(mutex_);
    if (runners_ > 1) return static_cast<void>(--runners_);
    retrying_ = true;
  }
  Status for_the_rest = Status::kUnavailable;
  or_miss([&] { for_the_rest = retry_failed(cluster, gpu); });
  const MutexLock lock(mutex_);
  --runners_;
  finish(for_the_rest);
}

// The first thread to arrive goes through every batch, so the others need not get a connection.
void Call::run_batches(size_t arrival, GpuWorker* gpu) {
  using Need = ConnectionPool::Need;
  for (size_t i = 0; i < batches_.size(); ++i) {
    NodeBatch& batch = batches_[(arrival + i) % batches_.size()];
    if (batch.empty() || !going(batch)) continue;
    bool had_connection = false;
    const auto work = [&](Connection& connection) {
      had_connection = true;
      try {
        transfer(batch, connection, gpu);
      } catch (const GpuError&) {
        ++connection.stats().gpu_errors;
        stop(Status::kUnavailable);  // Another node would fare no better.
        throw;
      }
    };
    const Status outcome = batch.pool->with_connection(
        target_.deadline, work, arrival == 0 ? Need::kRequired : Need::kOptional);
    if (outcome != Status::kOk && had_connection) batch.stopped = outcome;
  }
}

// Returns the status for the blocks that are left without one.
Status Call::retry_failed(ClusterClient& cluster, GpuWorker* gpu) {
  Status for_the_rest = Status::kUnavailable;
  while (!batches_.empty()) {
    std::deque<NodeBatch> ended;
    ended.swap(batches_);
    for (NodeBatch& batch : ended) {
      if (batch.stopped == Status::kOk && !batch.empty()) batch.stopped = Status::kUnavailable;
      if (batch.stopped != Status::kOk) for_the_rest = batch.stopped;
    }
    if (going()) plan_again(cluster, ended);
    run_batches(0, gpu);
  }
  going();
  return for_the_rest;
}

bool Call::going() {
  if (Steady::now() >= target_.deadline) stop(Status::kDeadline);
  return stopped_ == Status::kOk;
}

void Call::stop(Status why) {
  Status running = Status::kOk;
  stopped_.compare_exchange_strong(running, why);
}

void Call::cancel(Status why) {
  stop(why);
  const MutexLock lock(mutex_);
  if (runners_ == 0 && !done_) finish(why);
}

void Call::finish(Status for_the_rest) {
  stop(for_the_rest);
  std::ranges::replace(statuses_, kPending, stopped_.load());
  for (auto run = statuses_.begin(); run != statuses_.end();) {
    const Status status = *run;
    const auto end =
        std::find_if(run, statuses_.end(), [&](Status next) { return next != status; });
    if (status != Status::kOk)
      std::fill_n(sizes_.begin() + (run - statuses_.begin()), end - run, 0);
    const auto number = static_cast<size_t>(status);
    if (outcomes_ && number < outcomes_->size()) (*outcomes_)[number] += end - run;
    run = end;
  }
  finishing();
  done_ = true;
  finished_.notify_all();
}

bool Call::wait_until(Steady::time_point limit) {
  const MutexLock lock(mutex_);
  while (!done_ && finished_.wait_until(mutex_, std::min(limit, target_.deadline))) {
  }
  // A call whose deadline has passed may still be queued behind others.
  if (!done_ && !going() && runners_ == 0) finish(Status::kDeadline);
  while (!done_ && finished_.wait_until(mutex_, limit)) {
  }
  return done_;
}

std::vector<Key> Call::keys(size_t first, size_t count) const {
  return {&target_.keys[first], &target_.keys[first] + count};
}

size_t Transfer::width() const {
  const size_t blocks = target_.keys.size();
  return std::max<size_t>(1, std::min(blocks, blocks * target_.block_bytes / kLeastWindowBytes));
}

size_t Transfer::blocks_per_window(size_t connections) const {
  // A small batch is still spread over the connections.
  const size_t share = target_.keys.size() * target_.block_bytes / std::max<size_t>(1, connections);
  const size_t bytes = std::clamp(share, kLeastWindowBytes, kWindowBytes);
  const size_t blocks = width() == 1 ? target_.keys.size() : bytes / target_.block_bytes;
  return std::max<size_t>(
      1, std::min({blocks, wire::kMaxTransferKeys, kWindowRanges / layout_.parts.size()}));
}

}  // namespace ctxmem
