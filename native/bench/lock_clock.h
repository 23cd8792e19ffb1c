// Times every mutex in the program. The linker sends each pthread_mutex_lock and unlock here, so
// the store is measured as it ships, with no hook of its own.
#pragma once

#include <cstdint>

namespace ctxmem::bench {

enum class Timing : uint8_t {
  kOff,
  kWall,  // cheap enough to sum over short holds
  kCpu,   // leaves out the time in which the thread was not running
};

// The calling thread's, from its first mutex taken to its last one released.
struct LockTimes {
  double total = 0;
  double longest = 0;
  uint64_t holds = 0;
  uint64_t holds_over_1ms = 0;
};

double seconds_on(Timing clock);
void start_timing_locks(Timing clock);
LockTimes stop_timing_locks();

}  // namespace ctxmem::bench
