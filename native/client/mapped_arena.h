#pragma once

#include <memory>

#include "base/mutex.h"
#include "wire/messages.h"

namespace ctxmem {

// A node's arena, mapped read-only into this process. Pages are mapped as they are first read, so
// the page tables grow only with what this process gets. Forked children and core dumps leave the
// mapping out, since it holds other processes' blocks.
class MappedArena {
 public:
  // Throws std::runtime_error if `file` does not hold such an arena, or cannot be mapped.
  MappedArena(const Fd& file, const wire::Arena& place);

  // Copies the extents, end to end, to the targets. Throws Broken, with nothing written, if an
  // extent lies outside the arena or the two lists differ in length.
  void copy(std::span<const wire::Extent> extents, std::span<const Bytes> targets) const;

 private:
  Mapping mapping_;
  ConstBytes arena_;
};

// Lets the connections to one node share a mapping. They own it, so the mapping ends with the last
// of them and cannot keep a dead node's memory allocated. Thread-safe.
class ArenaSlot {
 public:
  // Null if no connection has the arena mapped.
  std::shared_ptr<const MappedArena> find();
  // Maps the file, unless another connection has done so meanwhile. Throws as MappedArena does.
  std::shared_ptr<const MappedArena> map(const Fd& file, const wire::Arena& place);

 private:
  Mutex mutex_;
  std::weak_ptr<const MappedArena> arena_ GUARDED_BY(mutex_);
};

}  // namespace ctxmem
