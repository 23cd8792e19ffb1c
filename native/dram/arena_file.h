#pragma once

#include "base/system.h"

namespace ctxmem {

// The shared file in which the arena lies. Clients on this host may map it to read.
class ArenaFile {
 public:
  // A file with no name, which ends with its last descriptor and mapping.
  explicit ArenaFile(size_t arena_bytes);

  Bytes arena() const { return mapping_.bytes().first(arena_bytes_); }
  // Where the arena starts in the file. It is a multiple of the file's page size.
  uint64_t arena_offset() const { return 0; }
  // For clients. It cannot be mapped for writing.
  int read_only_fd() const { return read_only_.get(); }

 private:
  size_t arena_bytes_;
  Fd file_;
  Fd read_only_;
  Mapping mapping_;
};

}  // namespace ctxmem
