#include "dram/arena_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

namespace ctxmem {

ArenaFile::ArenaFile(size_t arena_bytes)
    : arena_bytes_(arena_bytes),
      file_(memfd_create("ctxmem-arena", MFD_CLOEXEC | MFD_ALLOW_SEALING)),
      mapping_(Mapping::reserve(arena_bytes)) {
  if (!file_) throw_errno("memfd_create");
  if (fallocate(file_.get(), 0, 0, static_cast<off_t>(mapping_.size())) != 0) {
    throw_errno("cannot allocate " + std::to_string(arena_bytes) + " bytes");
  }
  map_file(mapping_.bytes(), file_.get(), 0, MAP_SHARED);
  populate(mapping_.bytes());
  // The seal holds even against a client that opens the file again through /proc.
  if (fcntl(file_.get(), F_ADD_SEALS, F_SEAL_FUTURE_WRITE | F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
    throw_errno("cannot seal the arena");
  }
  read_only_ =
      Fd(open(("/proc/self/fd/" + std::to_string(file_.get())).c_str(), O_RDONLY | O_CLOEXEC));
  if (!read_only_) throw_errno("cannot open the arena for reading");
}

}  // namespace ctxmem
