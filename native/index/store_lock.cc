#include "index/store_lock.h"

#include <thread>

namespace ctxmem {
namespace {

// Most holds end within a few microseconds, which is less than it takes to sleep and wake.
constexpr int kSpins = 400;

void relax_cpu() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

template <typename Done>
void await_value(const std::atomic<uint32_t>& word, Done done) {
  int spins = 0;
  for (uint32_t seen = word; !done(seen); seen = word) {
    ++spins < kSpins ? relax_cpu() : word.wait(seen);
  }
}

}  // namespace

void StoreLock::enter_as_reader() {
  const uint32_t writer = entered_.fetch_add(kReader) % kReader;
  if (writer != 0) await_value(entered_, [&](uint32_t now) { return now % kReader != writer; });
}

void StoreLock::leave_as_reader() {
  left_ += kReader;
  if (writer_waits_) left_.notify_all();
}

void StoreLock::lock_mutex() {
  if (mutex_.try_lock()) return;
  ++mutex_waiters_;
  for (int spins = 0; !mutex_.try_lock(); relax_cpu()) {
    if (++spins < kSpins / 2) continue;
    mutex_.lock();
    break;
  }
  --mutex_waiters_;
  ++handovers_;
}

// The mutex is not fair: a thread that unlocks and locks again at once would beat those asleep.
void StoreLock::pass_mutex_on() {
  const uint32_t handovers = handovers_;
  const bool awaited = mutex_waiters_ > 0;
  mutex_.unlock();
  while (awaited && handovers_ == handovers) std::this_thread::yield();
}

void StoreLock::exclude_readers() {
  phase_ ^= kPhase;
  const uint32_t readers = entered_.fetch_add(kWriter | phase_);
  if (left_ == readers) return;
  writer_waits_ = true;
  await_value(left_, [&](uint32_t left) { return left == readers; });
  writer_waits_ = false;
}

void StoreLock::admit_readers() {
  const uint32_t readers = entered_ -= kWriter | phase_;
  if (readers != left_) entered_.notify_all();
}

}  // namespace ctxmem
