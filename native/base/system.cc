#include "base/system.h"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <system_error>
#include <thread>

namespace ctxmem {
namespace {

constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS;
constexpr int kReadWrite = PROT_READ | PROT_WRITE;
constexpr int kHugePage2MiB = 21 << MAP_HUGE_SHIFT;

}  // namespace

void throw_errno(const std::string& what) {
  throw std::system_error(errno, std::generic_category(), what);
}

size_t page_size() {
  static const auto kSize = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  return kSize;
}

unsigned usable_cores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
  return std::max(1U, std::thread::hardware_concurrency());
}

std::set<unsigned> usable_numa_nodes() {
  std::set<unsigned> nodes;
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return nodes;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (!CPU_ISSET(core, &allowed)) continue;
    const std::string folder = "/sys/devices/system/cpu/cpu" + std::to_string(core);
    std::error_code unreadable;
    for (const auto& entry : std::filesystem::directory_iterator(folder, unreadable)) {
      const std::string name = entry.path().filename();
      if (name.starts_with("node")) nodes.insert(std::strtoul(&name[4], nullptr, 10));
    }
  }
  return nodes;
}

uint64_t random_u64() {
  uint64_t value = 0;
  if (getentropy(&value, sizeof value) != 0) throw_errno("getentropy");
  return value;
}

void become_background_thread(const char* name) {
  sigset_t signals;
  sigfillset(&signals);
  for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&signals, fault);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  pthread_setname_np(pthread_self(), name);
}

// From Linux 6.12 on, a thread that wakes preempts one that has a longer time slice than its own.
// The default is 0.7 to 3 ms. Older kernels ignore the slice. Niceness would starve the thread
// among many busy ones.
static void set_time_slice(uint32_t policy, std::chrono::nanoseconds slice) {
  struct {
    uint32_t size = 48;  // this is the first version of the kernel's sched_attr
    uint32_t policy = 0;
    uint64_t flags = 0;
    int32_t nice = getpriority(PRIO_PROCESS, 0);
    uint32_t priority = 0;
    int64_t runtime = 0;
    uint64_t deadline = 0;
    uint64_t period = 0;
  } attributes{.policy = policy, .runtime = slice.count()};
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

void give_way_to_wakeups() { set_time_slice(SCHED_BATCH, Millis(4)); }

void preempt_on_wakeup() {
  // An operator who chose another policy for the process keeps it.
  if (sched_getscheduler(0) != SCHED_OTHER) return;
  set_time_slice(SCHED_OTHER, std::chrono::microseconds(100));  // the kernel's shortest
}

std::thread background_thread(const char* name, std::function<void()> work) {
  return std::thread([name, work = std::move(work)] {
    become_background_thread(name);
    for (;;) {
      try {
        return work();
      } catch (const std::exception&) {
        std::this_thread::sleep_for(Millis(100));
      }
    }
  });
}

Fd::~Fd() {
  if (fd_ >= 0) close(fd_);
}

Mapping::~Mapping() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

Mapping Mapping::reserve(size_t size, size_t alignment) {
  size = round_up(size, page_size());
  void* loose = mmap(nullptr, size + alignment, PROT_NONE, kAnonymous | MAP_NORESERVE, -1, 0);
  if (loose == MAP_FAILED) throw_errno("cannot map " + std::to_string(size) + " bytes");
  const size_t lead = round_up(address_of(loose), alignment) - address_of(loose);
  std::byte* start = static_cast<std::byte*>(loose) + lead;
  if (lead > 0) munmap(loose, lead);
  munmap(start + size, alignment - lead);
  return Mapping({start, size});
}

Mapping Mapping::on_demand(size_t size) {
  Mapping mapping = reserve(size);
  if (mprotect(mapping.data(), mapping.size(), kReadWrite) != 0) {
    throw_errno("cannot allocate " + std::to_string(size) + " bytes");
  }
  madvise(mapping.data(), mapping.size(), MADV_NOHUGEPAGE);
  return mapping;
}

Mapping Mapping::prefaulted(size_t size) {
  // Reserved huge pages are scarce, so a range smaller than one does not take any.
  if (size >= kHugePageBytes) {
    const size_t rounded = round_up(size, kHugePageBytes);
    void* huge = mmap(nullptr, rounded, kReadWrite,
                      kAnonymous | MAP_HUGETLB | kHugePage2MiB | MAP_POPULATE, -1, 0);
    if (huge != MAP_FAILED) {
      Mapping mapping({static_cast<std::byte*>(huge), rounded});
      // MAP_POPULATE is silent about a cgroup's limit, which the first access would meet as SIGBUS.
      if (madvise(huge, rounded, kPopulateWrite) == 0) return mapping;
    }
  }

  Mapping mapping = reserve(size);
  if (mmap(mapping.data(), mapping.size(), kReadWrite, kAnonymous | MAP_FIXED, -1, 0) ==
      MAP_FAILED) {
    throw_errno("cannot allocate " + std::to_string(size) + " bytes");
  }
  madvise(mapping.data(), mapping.size(), MADV_HUGEPAGE);
  for (size_t at = 0; at < mapping.size(); at += page_size()) mapping.data()[at] = std::byte{0};
  return mapping;
}

void map_file(Bytes where, int fd, uint64_t offset, int sharing) {
  if (mmap(where.data(), where.size(), kReadWrite, sharing | MAP_FIXED, fd,
           static_cast<off_t>(offset)) == MAP_FAILED) {
    throw_errno("cannot map shared memory");
  }
}

void populate(Bytes pages) {
  // Reading is enough, since a read fault maps shared memory writable, and many pages at a time.
  const volatile std::byte* data = pages.data();
  for (size_t at = 0; at < pages.size(); at += page_size()) (void)std::byte{data[at]};
}

void try_populate(Bytes pages) { madvise(pages.data(), pages.size(), kPopulateRead); }

bool allocate_file(int fd, uint64_t offset, size_t size) {
  while (fallocate(fd, 0, static_cast<off_t>(offset), static_cast<off_t>(size)) != 0) {
    if (errno != EINTR) return false;
  }
  return true;
}

}  // namespace ctxmem
