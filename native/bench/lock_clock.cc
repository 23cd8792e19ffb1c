#include "bench/lock_clock.h"

#include <pthread.h>

#include <algorithm>
#include <ctime>

namespace ctxmem::bench {
namespace {

thread_local Timing timing = Timing::kOff;
thread_local int depth = 0;
thread_local double taken_at = 0;
thread_local LockTimes times;

int note_taken(int error) {
  if (error == 0 && timing != Timing::kOff && depth++ == 0) taken_at = seconds_on(timing);
  return error;
}

}  // namespace

double seconds_on(Timing clock) {
  timespec now{};
  clock_gettime(clock == Timing::kCpu ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC, &now);
  return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) / 1e9;
}

void start_timing_locks(Timing clock) {
  times = {};
  timing = clock;
}

LockTimes stop_timing_locks() {
  timing = Timing::kOff;
  return times;
}

extern "C" {

int __real_pthread_mutex_lock(pthread_mutex_t* mutex);
int __real_pthread_mutex_trylock(pthread_mutex_t* mutex);
int __real_pthread_mutex_unlock(pthread_mutex_t* mutex);

int __wrap_pthread_mutex_lock(pthread_mutex_t* mutex) {
  return note_taken(__real_pthread_mutex_lock(mutex));
}

int __wrap_pthread_mutex_trylock(pthread_mutex_t* mutex) {
  return note_taken(__real_pthread_mutex_trylock(mutex));
}

int __wrap_pthread_mutex_unlock(pthread_mutex_t* mutex) {
  if (timing != Timing::kOff && --depth == 0) {
    const double held = seconds_on(timing) - taken_at;
    times.total += held;
    ++times.holds;
    times.holds_over_1ms += held > 1e-3 ? 1 : 0;
    times.longest = std::max(times.longest, held);
  }
  return __real_pthread_mutex_unlock(mutex);
}
}

}  // namespace ctxmem::bench
