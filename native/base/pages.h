// Gives a large shared mapping its memory.
#pragma once

#include "base/bytes.h"

namespace ctxmem {

// Allocates every page of a shared mapping of a tmpfs or hugetlbfs file, on all usable cores. Pages
// that exist keep their contents. New pages are huge where the kernel allows it, and are dealt in
// turn to the usable NUMA nodes, unless the process has a memory policy. Returns false if memory or
// the file system's space runs out.
bool allocate_pages(Bytes mapping, int fd, uint64_t offset, size_t file_page_size);

}  // namespace ctxmem
