#include "client/thread_pool.h"

#include <system_error>

namespace ctxmem {
namespace {

constexpr size_t kMaxQueued = 4096;

}  // namespace

ThreadPool::~ThreadPool() {
  {
    const MutexLock lock(mutex_);
    closing_ = true;
    for (const Job& job : queue_) job.call->cancel();
    for (const auto& call : running_) {
      if (call) call->cancel();
    }
  }
  queued_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

bool ThreadPool::enqueue(const std::shared_ptr<Call>& call, size_t runners, IfFull if_full) try {
  if (runners == 0) return true;
  const size_t connections = cluster_.parallelism();
  {
    const MutexLock lock(mutex_);
    if (queue_.size() >= kMaxQueued && if_full == IfFull::kGiveUp) return false;
    while (queue_.size() >= kMaxQueued) taken_.wait(mutex_);
    running_.resize(std::max(running_.size(), connections));
    threads_.reserve(connections);
    try {
      while (threads_.size() < connections) {
        const size_t number = threads_.size();
        threads_.push_back(background_thread("ctxmem-call", [this, number] { work(number); }));
      }
    } catch (const std::system_error&) {
      if (threads_.empty()) return false;
    }
    queue_.push_back({call, runners});
  }
  for (size_t i = 0; i < runners; ++i) queued_.notify_one();
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

void ThreadPool::work(size_t number) {
  for (;;) {
    Call* call = nullptr;
    {
      const MutexLock lock(mutex_);
      running_[number].reset();
      while (!closing_ && queue_.empty()) queued_.wait(mutex_);
      if (closing_) return;
      call = (running_[number] = queue_.front().call).get();
      if (--queue_.front().runners == 0) {
        queue_.pop_front();
        taken_.notify_one();
      }
    }
    call->run(cluster_);
  }
}

}  // namespace ctxmem
