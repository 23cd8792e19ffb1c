#include "client/mapped_arena.h"

#include <sys/mman.h>
#include <sys/stat.h>

namespace ctxmem {

MappedArena::MappedArena(const Fd& file, const wire::Arena& place) {
  struct stat facts{};
  if (!file) throw std::runtime_error("its descriptor did not arrive");
  if (fstat(file.get(), &facts) != 0) throw_errno("fstat");
  // Reading past the end of the file would raise SIGBUS.
  const auto file_bytes = static_cast<uint64_t>(facts.st_size);
  if (place.size == 0 || place.offset > file_bytes || place.size > file_bytes - place.offset) {
    throw std::runtime_error("it lies outside its file");
  }
  // A huge page is mapped whole only where the address and the file's offset are both aligned to
  // it. hugetlbfs gives the size of its pages as the block size.
  const size_t file_page = std::max<size_t>(page_size(), facts.st_blksize);
  const size_t alignment = std::max(kHugePageBytes, file_page);
  const uint64_t start = round_down(place.offset, alignment);
  const size_t length = round_up(place.offset - start + place.size, file_page);
  mapping_ = Mapping::reserve(length, alignment);
  std::byte* const at = mapping_.data();
  if (mmap(at, length, PROT_READ, MAP_SHARED | MAP_FIXED | MAP_NORESERVE, file.get(),
           static_cast<off_t>(start)) == MAP_FAILED) {
    throw_errno("mmap");
  }
  for (const int advice : {MADV_DONTFORK, MADV_DONTDUMP}) {
    if (madvise(at, length, advice) != 0) throw_errno("madvise");
  }
  pages_ = {at, length};
  arena_ = {at + (place.offset - start), place.size};
}

std::vector<Bytes> MappedArena::ranges(std::span<const wire::Extent> extents, size_t total) const {
  std::vector<Bytes> ranges;
  ranges.reserve(extents.size());
  for (const auto [offset, length] : extents) {
    if (length == 0 || length > total || offset > arena_.size() ||
        length > arena_.size() - offset) {
      throw Broken("the node named bytes outside its arena, or too many");
    }
    total -= length;
    ranges.push_back(arena_.subspan(offset, length));
  }
  if (total > 0) throw Broken("the node named too few bytes of its arena");
  return ranges;
}

std::shared_ptr<MappedArena> ArenaSlot::find() {
  const MutexLock lock(mutex_);
  return arena_.lock();
}

std::shared_ptr<MappedArena> ArenaSlot::map(const Fd& file, const wire::Arena& place) {
  const MutexLock lock(mutex_);
  auto arena = arena_.lock();
  if (!arena) arena_ = arena = std::make_shared<MappedArena>(file, place);
  return arena;
}

}  // namespace ctxmem
