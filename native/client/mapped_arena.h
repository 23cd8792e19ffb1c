#pragma once

#include <atomic>
#include <memory>

#include "base/mutex.h"
#include "wire/messages.h"

namespace ctxmem {

// A node's arena, mapped read-only into this process. Pages are mapped as they are first read, so
// the page tables grow only with what this process gets. Forked children and core dumps leave the
// mapping out, since it holds other processes' blocks.
class MappedArena : public std::enable_shared_from_this<MappedArena> {
 public:
  // Throws std::runtime_error if `file` does not hold such an arena, or cannot be mapped.
  MappedArena(const Fd& file, const wire::Arena& place);

  // Where the extents lie in this process. The ranges are read-only. Throws Broken if one lies
  // outside the arena, or if they do not add up to `total` bytes.
  std::vector<Bytes> ranges(std::span<const wire::Extent> extents, size_t total) const;

  // The whole pages that hold the arena.
  ConstBytes pages() const { return pages_; }
  // How much of them, from the start, a GPU can read. Whoever has pinned those keeps the mapping
  // for as long as any connection has it.
  std::atomic<size_t> pinned_bytes = 0;

 private:
  Mapping mapping_;
  ConstBytes pages_;
  Bytes arena_;
};

// Lets the connections to one node share a mapping. They own it, so the mapping ends with the last
// of them and cannot keep a dead node's memory allocated. Only a client that is frozen keeps that
// memory, since it cannot notice the node's death. Thread-safe.
class ArenaSlot {
 public:
  // Null if no connection has the arena mapped.
  std::shared_ptr<MappedArena> find();
  // Maps the file, unless another connection has done so meanwhile. Throws as MappedArena does.
  std::shared_ptr<MappedArena> map(const Fd& file, const wire::Arena& place);

 private:
  Mutex mutex_;
  std::weak_ptr<MappedArena> arena_ GUARDED_BY(mutex_);
};

}  // namespace ctxmem
