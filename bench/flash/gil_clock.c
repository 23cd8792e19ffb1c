// Adds up how long a CPython process holds the GIL. LD_PRELOAD loads it, and the totals appear in
// the file that GIL_CLOCK_FILE names.
//
// CPython signals one condition variable whenever it takes the GIL, and another whenever it
// releases it. It does both under the GIL's own mutex, which thus also guards the state here.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static volatile struct {
  int64_t wall_ns, cpu_ns, takes;
}* totals;
static int (*real_signal)(pthread_cond_t*);
static pthread_cond_t *on_take, *on_release;
static int64_t wall_at_take, cpu_at_take;

static int64_t now(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

__attribute__((constructor)) static void start(void) {
  // On x86, a search without the version can find an older, incompatible function.
  real_signal = dlvsym(RTLD_NEXT, "pthread_cond_signal", "GLIBC_2.3.2");
  if (!real_signal) real_signal = dlsym(RTLD_NEXT, "pthread_cond_signal");
  const char* path = getenv("GIL_CLOCK_FILE");
  const int file = path ? open(path, O_RDWR) : -1;
  totals = mmap(NULL, sizeof *totals, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (!real_signal || totals == MAP_FAILED) abort();
  close(file);
}

int pthread_cond_signal(pthread_cond_t* condition) {
  // The interpreter takes and releases the GIL before any other code signals anything.
  if (!on_take) {
    on_take = condition;
  } else if (!on_release && condition != on_take) {
    on_release = condition;
  }
  if (condition == on_take) {
    cpu_at_take = now(CLOCK_THREAD_CPUTIME_ID);
    wall_at_take = now(CLOCK_MONOTONIC);
  } else if (condition == on_release) {
    totals->wall_ns += now(CLOCK_MONOTONIC) - wall_at_take;
    totals->cpu_ns += now(CLOCK_THREAD_CPUTIME_ID) - cpu_at_take;
    totals->takes += 1;
  }
  return real_signal(condition);
}
