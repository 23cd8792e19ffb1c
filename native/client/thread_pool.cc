#include "client/thread_pool.h"

#include <system_error>

namespace ctxmem {
namespace {

constexpr size_t kMaxQueued = 4096;

}  // namespace

ThreadPool::~ThreadPool() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
    for (const Job& job : queue_) job.call->cancel();
    for (const auto& call : running_) {
      if (call) call->cancel();
    }
  }
  queued_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

bool ThreadPool::enqueue(const std::shared_ptr<Call>& call, size_t runners) try {
  if (runners == 0) return true;
  const size_t connections = cluster_.parallelism();
  std::unique_lock lock(mutex_);
  taken_.wait(lock, [&] { return queue_.size() < kMaxQueued; });
  running_.resize(std::max(running_.size(), connections));
  threads_.reserve(connections);
  try {
    while (threads_.size() < connections) {
      threads_.push_back(
          background_thread("ctxmem-call", [this, number = threads_.size()] { work(number); }));
    }
  } catch (const std::system_error&) {
    if (threads_.empty()) return false;
  }
  queue_.push_back({call, runners});
  lock.unlock();
  for (size_t i = 0; i < runners; ++i) queued_.notify_one();
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

void ThreadPool::work(size_t number) {
  std::unique_lock lock(mutex_);
  for (;;) {
    queued_.wait(lock, [&] { return closing_ || !queue_.empty(); });
    if (closing_) return;
    Call& call = *(running_[number] = queue_.front().call);
    if (--queue_.front().runners == 0) {
      queue_.pop_front();
      taken_.notify_one();
    }
    lock.unlock();
    call.run(cluster_);
    lock.lock();
    running_[number].reset();
  }
}

}  // namespace ctxmem
