// The store's lock, which can be held in three ways. docs/architecture.md says who uses each.
//
// Long work releases the lock in steps. Purged memory is zeroed, and the policy's model is fitted,
// with no lock held. A few holds still grow with one session, chain or batch: pinning a session or
// finding its blocks, copying a prefix to another node, and settling a cold tier's batch.
#pragma once

#include <atomic>

#include "base/mutex.h"

namespace ctxmem {

// What the three guards allow, for the compiler's check. These objects hold no state. They are
// global so that each part of the store can name them without a pointer to the lock.
struct CAPABILITY Permission {};
namespace may {
inline Permission read_index;
inline Permission use_policy;
inline Permission write_index;
}  // namespace may

// Any guard will do. The function may read entries, and change only their atomic fields.
#define READS_INDEX REQUIRES(may::read_index)
// Needs a PolicyLock or a WriteLock. It changes what readers never see: orders, chains, counters.
#define USES_POLICY REQUIRES(may::read_index, may::use_policy)
// Needs a WriteLock.
#define WRITES_INDEX REQUIRES(may::read_index, may::use_policy, may::write_index)

// A mutex, and a phase-fair reader-writer lock whose one writer is the holder of that mutex.
// Readers that arrive during a write enter before the next write, so neither side starves.
class StoreLock {
 public:
  // How many blocks a loop handles between two calls of yield(), under an exclusive guard.
  static constexpr size_t kStep = 64;

 private:
  friend class ReadLock;
  friend class PolicyLock;
  friend class WriteLock;

  // The low bits of `entered_` say that a writer is present, and tell it from the one before.
  static constexpr uint32_t kWriter = 1;
  static constexpr uint32_t kPhase = 2;
  static constexpr uint32_t kReader = 4;

  void enter_as_reader();
  void leave_as_reader();
  void lock_mutex();
  void unlock_mutex() { mutex_.unlock(); }
  // Unlocks the mutex, and returns once a thread that was waiting for it has got it.
  void pass_mutex_on();
  void exclude_readers();
  void admit_readers();

  alignas(64) std::atomic<uint32_t> entered_ = 0;
  alignas(64) std::atomic<uint32_t> left_ = 0;
  // Readers poll this between groups of keys, so it has a cache line that they do not write.
  alignas(64) std::atomic<bool> writer_waits_ = false;
  alignas(64) std::mutex mutex_;
  std::atomic<uint32_t> mutex_waiters_ = 0;
  std::atomic<uint32_t> handovers_ = 0;
  uint32_t phase_ = 0;
};

// Shared with other readers, and with one PolicyLock.
class SCOPED_CAPABILITY ReadLock {
 public:
  explicit ReadLock(StoreLock& lock) ACQUIRE(may::read_index) NO_THREAD_SAFETY_ANALYSIS
      : lock_(lock) {
    lock_.enter_as_reader();
  }
  ReadLock(const ReadLock&) = delete;
  ReadLock& operator=(const ReadLock&) = delete;
  ~ReadLock() RELEASE() NO_THREAD_SAFETY_ANALYSIS { lock_.leave_as_reader(); }

  bool writer_waits() const { return lock_.writer_waits_.load(std::memory_order_relaxed); }
  // Lets a waiting writer in. Any entry that is not pinned may change meanwhile.
  void yield() {
    if (!writer_waits()) return;
    lock_.leave_as_reader();
    lock_.enter_as_reader();
  }

 private:
  StoreLock& lock_;
};

// Excludes other PolicyLocks and WriteLocks, but not readers.
class SCOPED_CAPABILITY PolicyLock {
 public:
  explicit PolicyLock(StoreLock& lock)
      ACQUIRE(may::read_index, may::use_policy) NO_THREAD_SAFETY_ANALYSIS : lock_(lock) {
    this->lock();
  }
  PolicyLock(const PolicyLock&) = delete;
  PolicyLock& operator=(const PolicyLock&) = delete;
  ~PolicyLock() RELEASE() NO_THREAD_SAFETY_ANALYSIS { unlock(); }

  // Lets others in. Any entry that is not pinned may change meanwhile.
  void yield() {
    lock_.pass_mutex_on();
    lock();
  }
  // Yields on every kStep-th call.
  void step() {
    if (++steps_ % StoreLock::kStep == 0) yield();
  }

  // These two are for std::condition_variable_any.
  void lock() { lock_.lock_mutex(); }
  void unlock() { lock_.unlock_mutex(); }

 private:
  StoreLock& lock_;
  size_t steps_ = 0;
};

// Excludes everyone. Its methods are as a PolicyLock's.
class SCOPED_CAPABILITY WriteLock {
 public:
  explicit WriteLock(StoreLock& lock)
      ACQUIRE(may::read_index, may::use_policy, may::write_index) NO_THREAD_SAFETY_ANALYSIS
      : lock_(lock) {
    this->lock();
  }
  WriteLock(const WriteLock&) = delete;
  WriteLock& operator=(const WriteLock&) = delete;
  ~WriteLock() RELEASE() NO_THREAD_SAFETY_ANALYSIS { unlock(); }

  void yield() {
    unlock_during([] {});
  }
  template <typename Work>
  void unlock_during(Work work) {
    lock_.admit_readers();
    lock_.pass_mutex_on();
    work();
    lock();
  }
  void step() {
    if (++steps_ % StoreLock::kStep == 0) yield();
  }

  void lock() {
    lock_.lock_mutex();
    lock_.exclude_readers();
  }
  void unlock() {
    lock_.admit_readers();
    lock_.unlock_mutex();
  }

 private:
  StoreLock& lock_;
  size_t steps_ = 0;
};

}  // namespace ctxmem
