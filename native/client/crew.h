#pragma once

#include <deque>

#include "client/call.h"

namespace ctxmem {

// Threads that run calls in the background. They start when first needed, and sleep when idle.
class Crew {
 public:
  explicit Crew(Fleet& fleet) : fleet_(fleet) {}
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;
  // Cancels what is queued or running.
  ~Crew();

  // Has up to `runners` threads join the call. Waits while the queue is full. False if the
  // system gives it no thread.
  bool enlist(const std::shared_ptr<Call>& call, size_t runners);

 private:
  struct Ticket {
    std::shared_ptr<Call> call;
    size_t runners;
  };

  void work(size_t number);

  Fleet& fleet_;
  std::mutex mutex_;
  std::condition_variable queued_;
  std::condition_variable taken_;
  std::deque<Ticket> queue_;
  std::vector<std::thread> threads_;
  std::vector<std::shared_ptr<Call>> running_;  // by thread
  bool closing_ = false;
};

}  // namespace ctxmem
