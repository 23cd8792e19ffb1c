#include "base/pages.h"

#include <fcntl.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <vector>

#include "base/system.h"

namespace ctxmem {
namespace {

constexpr unsigned kMaxNumaNodes = 1024;
// Starting a thread is not worth it for less.
constexpr size_t kMinBytesPerThread = 32 * kMiB;

// The calling thread's next pages come from that node for as long as it has any.
void prefer_numa_node(unsigned node) {
  std::array<uint64_t, kMaxNumaNodes / 64> mask{};
  mask[node / 64] = uint64_t{1} << (node % 64);
  syscall(SYS_set_mempolicy, MPOL_PREFERRED, mask.data(), kMaxNumaNodes + 1);
}

bool allocate_stripe(Bytes stripe, int fd, uint64_t offset, bool collapse) {
  // Shared memory has its own switch for huge pages, which is usually off. A collapse ignores the
  // switch, but it needs one page to start from.
  if (collapse && madvise(stripe.data(), page_size(), kPopulateWrite) == 0) {
    madvise(stripe.data(), stripe.size(), kCollapseIntoHugePages);
  }
  if (madvise(stripe.data(), stripe.size(), kPopulateWrite) == 0) return true;
  // Touching a page that cannot be had raises SIGBUS, so an old kernel allocates them first.
  if (errno != EINVAL || !allocate_file(fd, offset, stripe.size())) return false;
  populate(stripe);
  return true;
}

// Empty if there is only one, or if the process was started under a memory policy, which then
// decides.
std::vector<unsigned> numa_nodes_to_interleave() {
  int policy = MPOL_DEFAULT;
  if (syscall(SYS_get_mempolicy, &policy, nullptr, 0, nullptr, 0) != 0 || policy != MPOL_DEFAULT) {
    return {};
  }
  std::set<unsigned> nodes = usable_numa_nodes();
  nodes.erase(nodes.lower_bound(kMaxNumaNodes), nodes.end());
  return nodes.size() > 1 ? std::vector(nodes.begin(), nodes.end()) : std::vector<unsigned>();
}

}  // namespace

bool allocate_pages(Bytes mapping, int fd, uint64_t offset, size_t file_page_size) {
  const size_t stripe_bytes = std::max(kHugePageBytes, file_page_size);
  const size_t stripes = round_up(mapping.size(), stripe_bytes) / stripe_bytes;
  std::atomic<size_t> next = 0;
  std::atomic<bool> failed = false;
  const auto work = [&](std::span<const unsigned> nodes) {
    for (size_t i = next++; i < stripes && !failed; i = next++) {
      if (!nodes.empty()) prefer_numa_node(nodes[i % nodes.size()]);
      const Bytes rest = mapping.subspan(i * stripe_bytes);
      const bool collapse = file_page_size < kHugePageBytes && rest.size() >= kHugePageBytes;
      const Bytes stripe = rest.first(std::min(stripe_bytes, rest.size()));
      if (!allocate_stripe(stripe, fd, offset + i * stripe_bytes, collapse)) failed = true;
    }
  };

  // A memory policy belongs to a thread, so only threads that end here are given one.
  if (const size_t count = std::min<size_t>(usable_cores(), mapping.size() / kMinBytesPerThread)) {
    const std::vector<unsigned> nodes = numa_nodes_to_interleave();
    std::vector<std::jthread> threads;
    while (threads.size() < count) {
      threads.emplace_back([&] {
        become_background_thread("ctxmem-pages");
        work(nodes);
      });
    }
  } else {
    work({});
  }
  // An emulator may accept the advice and ignore it, so the file has the last word.
  struct stat status{};
  if (failed || fstat(fd, &status) != 0) return false;
  return static_cast<uint64_t>(status.st_blocks) * 512 >= offset + mapping.size() ||
         allocate_file(fd, offset, mapping.size());
}

}  // namespace ctxmem
