#pragma once

#include <sys/mman.h>

#include "base/system.h"

namespace ctxmem::flash {

// Of direct I/O, and of the stored format. It is not the page size.
constexpr size_t kAlignment = 4096;

// One thread's reusable buffer, aligned for direct I/O.
class Scratch {
 public:
  // Invalidates the previous result.
  Bytes take(size_t size) {
    if (size > memory_.size()) {
      memory_ = {};
      memory_ = Mapping::reserve(round_up(size, kHugePageBytes));
      if (mprotect(memory_.data(), memory_.size(), PROT_READ | PROT_WRITE) != 0) {
        memory_ = {};
        throw std::bad_alloc();
      }
      // A small buffer stays in small pages, since only its start is ever touched.
      if (size > kHugePageBytes / 4) madvise(memory_.data(), memory_.size(), MADV_HUGEPAGE);
    }
    return memory_.bytes().first(size);
  }

  // Frees the memory if a rare large block has made it large.
  void trim() {
    if (memory_.size() > kKept) memory_ = {};
  }

 private:
  static constexpr size_t kKept = 10 * kMiB;
  Mapping memory_;
};

}  // namespace ctxmem::flash
