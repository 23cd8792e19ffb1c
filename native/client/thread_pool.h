#pragma once

#include <deque>

#include "client/call.h"

namespace ctxmem {

// Threads that run calls in the background. They start when first needed, and sleep when idle.
class ThreadPool {
 public:
  explicit ThreadPool(ClusterClient& cluster) : cluster_(cluster) {}
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  // Cancels what is queued or running.
  ~ThreadPool();

  enum class IfFull : uint8_t { kWait, kGiveUp };

  // Has up to `runners` threads join the call. Returns false if none will.
  bool enqueue(const std::shared_ptr<Call>& call, size_t runners, IfFull if_full);

 private:
  struct Job {
    std::shared_ptr<Call> call;
    size_t runners;
  };

  void work(size_t number);

  ClusterClient& cluster_;
  Mutex mutex_;
  CondVar queued_;
  CondVar taken_;
  std::deque<Job> queue_ GUARDED_BY(mutex_);
  std::vector<std::thread> threads_ GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<Call>> running_ GUARDED_BY(mutex_);  // by the thread's number
  bool closing_ GUARDED_BY(mutex_) = false;
};

}  // namespace ctxmem
