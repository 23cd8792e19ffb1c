// Owning handles for descriptors and mappings, and the few system facts that the core needs.
#pragma once

#include <chrono>
#include <functional>
#include <set>
#include <string>
#include <thread>
#include <utility>

#include "base/bytes.h"

namespace ctxmem {

using Steady = std::chrono::steady_clock;
using Millis = std::chrono::milliseconds;

constexpr size_t kHugePageBytes = 2 * kMiB;

// Older C libraries lack these names for madvise(). Linux has the first two since 5.14, and the
// third since 6.1.
constexpr int kPopulateRead = 22;
constexpr int kPopulateWrite = 23;
constexpr int kCollapseIntoHugePages = 25;

// Throws std::system_error from errno.
[[noreturn]] void throw_errno(const std::string& what);

size_t page_size();
unsigned usable_cores();
// Those of the cores that this thread may run on.
std::set<unsigned> usable_numa_nodes();
uint64_t random_u64();

// Names the calling thread, and leaves signals to the interpreter's main thread.
void become_background_thread(const char* name);

// Runs `work` on such a thread until it returns. If the system runs out of something meanwhile and
// `work` throws, it starts again after a pause. Throws std::system_error if no thread can be made.
std::thread background_thread(const char* name, std::function<void()> work);

// Lets a thread that wakes up preempt this one, without lowering this one's share of the CPU.
void give_way_to_wakeups();

// Lets this thread preempt others when it wakes up, without raising its share of the CPU.
void preempt_on_wakeup();

class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// A range of address space that starts on a huge-page boundary.
class Mapping {
 public:
  Mapping() = default;
  Mapping(Mapping&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  Mapping& operator=(Mapping other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Mapping();

  // The range is inaccessible until map_file fills it.
  static Mapping reserve(size_t size, size_t alignment = kHugePageBytes);
  // Private memory whose pages come as they are written.
  static Mapping on_demand(size_t size);
  // Private memory with every page present, in huge pages where the kernel has them.
  static Mapping prefaulted(size_t size);

  std::byte* data() const { return bytes_.data(); }
  size_t size() const { return bytes_.size(); }
  Bytes bytes() const { return bytes_; }

 private:
  explicit Mapping(Bytes bytes) : bytes_(bytes) {}

  Bytes bytes_;
};

// Replaces the pages at `where` with a file's. `sharing` is MAP_SHARED or MAP_PRIVATE.
void map_file(Bytes where, int fd, uint64_t offset, int sharing);

// Makes every page present, so that transfers take no faults.
void populate(Bytes pages);
// As populate(), but it never raises a signal, and does nothing before Linux 5.14.
void try_populate(Bytes pages);

// Gives that range of the file its space, and extends the file if need be. False if there is none.
bool allocate_file(int fd, uint64_t offset, size_t size);

}  // namespace ctxmem
