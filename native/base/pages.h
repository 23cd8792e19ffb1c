// Gives a large shared mapping its memory.
#pragma once

#include <vector>

#include "base/bytes.h"

namespace ctxmem {

// Allocates every page of a shared mapping of a tmpfs or hugetlbfs file, on all usable cores. Pages
// that exist keep their contents. New pages are huge where the kernel allows it, and are dealt in
// turn to the nodes of numa_nodes_to_interleave(). Returns false if memory or the file system's
// space runs out.
bool allocate_pages(Bytes mapping, int fd, uint64_t offset, size_t file_page_size);

// The NUMA nodes of the cores that this thread may run on. It is empty if there is only one, or if
// the process was started under a memory policy, which then decides.
std::vector<unsigned> numa_nodes_to_interleave();

}  // namespace ctxmem
