#include "base/fork.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <set>

namespace ctxmem {
namespace {

struct Tracker {
  std::mutex mutex;
  std::set<int> sockets;
  std::atomic<unsigned> generation = 0;
};

// Never destroyed: sockets may close after static destructors have run.
Tracker& tracker() {
  static Tracker* const kTracker = [] {
    pthread_atfork([] { tracker().mutex.lock(); }, [] { tracker().mutex.unlock(); },
                   [] {
                     for (const int fd : tracker().sockets) close(fd);
                     tracker().sockets.clear();
                     ++tracker().generation;
                     tracker().mutex.unlock();
                   });
    return new Tracker;
  }();
  return *kTracker;
}

}  // namespace

unsigned fork_generation() { return tracker().generation; }

void close_in_children(int fd) {
  const std::lock_guard lock(tracker().mutex);
  tracker().sockets.insert(fd);
}

void stop_tracking(int fd) {
  const std::lock_guard lock(tracker().mutex);
  tracker().sockets.erase(fd);
}

}  // namespace ctxmem
