#include "dram/arena_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "base/checksum.h"
#include "base/pages.h"

namespace ctxmem {
namespace {

constexpr unsigned kMemfdHuge2MiB = MFD_HUGETLB | (21U << 26);
constexpr std::array kFileMagic{'C', 'T', 'X', 'M', 'E', 'M', 'D', 'R'};

// Every later version must keep the magic and the version where they are.
struct FileHeader {
  std::array<char, 8> magic{};
  uint32_t version = 0;
  uint32_t checksum = 0;  // of the header with this field as zero
  uint64_t arena_offset = 0;
  uint64_t arena_bytes = 0;

  uint32_t expected_checksum() const {
    FileHeader copy = *this;
    copy.checksum = 0;
    return Checksum().add(std::as_bytes(std::span(&copy, 1))).value();
  }
};

struct stat status_of_file(int fd) {
  struct stat status{};
  if (fstat(fd, &status) != 0) throw_errno("fstat");
  return status;
}

void resize_file(int fd, uint64_t size) {
  if (ftruncate(fd, static_cast<off_t>(size)) != 0) throw_errno("cannot set the file's size");
}

std::runtime_error no_room_for(size_t bytes) {
  return std::runtime_error("there is no room for " + std::to_string(bytes) + " bytes");
}

}  // namespace

ArenaFile::ArenaFile(size_t arena_bytes, int persistent_fd) : arena_bytes_(arena_bytes) {
  if (persistent_fd >= 0) {
    file_ = Fd(fcntl(persistent_fd, F_DUPFD_CLOEXEC, 0));
    if (!file_) throw_errno("dup");
    open_persistent();
  } else {
    // Reserved huge pages are scarce, so an arena smaller than one does not take any.
    if (arena_bytes < kHugePageBytes || !create_anonymous(true)) create_anonymous(false);
    // The seal holds even against a client that opens the file again through /proc.
    if (fcntl(file_.get(), F_ADD_SEALS, F_SEAL_FUTURE_WRITE | F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
      throw_errno("cannot seal the arena");
    }
  }
  // A new open file shares no lock with file_, so clients never keep the file in use.
  read_only_ =
      Fd(open(("/proc/self/fd/" + std::to_string(file_.get())).c_str(), O_RDONLY | O_CLOEXEC));
  if (!read_only_) throw_errno("cannot open the arena for reading");
}

Mapping ArenaFile::map(size_t size) const {
  Mapping mapping = Mapping::reserve(size, unit());
  map_file(mapping.bytes(), file_.get(), 0, MAP_SHARED);
  return mapping;
}

// Returns false if the kernel has too few reserved huge pages. Other failures throw.
bool ArenaFile::create_anonymous(bool hugetlb) {
  const unsigned flags = MFD_CLOEXEC | MFD_ALLOW_SEALING | (hugetlb ? kMemfdHuge2MiB : 0);
  file_page_size_ = hugetlb ? kHugePageBytes : page_size();
  const size_t size = round_up(arena_bytes_, file_page_size_);
  try {
    file_ = Fd(memfd_create("ctxmem-arena", flags));
    if (!file_) throw_errno("memfd_create");
    resize_file(file_.get(), size);
    Mapping mapping = map(size);
    if (!allocate_pages(mapping.bytes(), file_.get(), 0, file_page_size_)) throw no_room_for(size);
    mapping_ = std::move(mapping);
    return true;
  } catch (const std::runtime_error&) {
    if (hugetlb) return false;
    throw;
  }
}

void ArenaFile::open_persistent() {
  struct statfs system{};
  if (fstatfs(file_.get(), &system) != 0) throw_errno("fstatfs");
  // On a disk, the kernel would write the blocks out in plain text, and in any order.
  if (system.f_type != TMPFS_MAGIC && system.f_type != HUGETLBFS_MAGIC) {
    throw std::runtime_error("it is neither on tmpfs nor on hugetlbfs");
  }
  file_page_size_ = system.f_bsize;
  was_used_ = read_header();
  const bool is_new = !was_used_;
  if (fchmod(file_.get(), S_IRUSR | S_IWUSR) != 0) throw_errno("cannot set the file's mode");
  try {
    if (is_new) write_header();
    allocate_arena(is_new);
  } catch (const std::runtime_error&) {
    if (is_new) resize_file(file_.get(), 0);
    throw;
  }
}

// Whether the file is empty, or is what a kill in write_header leaves.
bool ArenaFile::is_blank() const {
  const uint64_t size = status_of_file(file_.get()).st_size;
  if (size != unit()) return size == 0;
  std::vector<char> rest(kHugePageBytes - sizeof(FileHeader));
  return pread(file_.get(), rest.data(), rest.size(), sizeof(FileHeader)) == std::ssize(rest) &&
         std::ranges::all_of(rest, [](char byte) { return byte == 0; });
}

// Returns false if the file is new.
bool ArenaFile::read_header() {
  FileHeader header;
  if (pread(file_.get(), &header, sizeof header, 0) < 0) throw_errno("cannot read the file");
  if (header.magic != kFileMagic) {
    if (header.magic == FileHeader().magic && is_blank()) return false;
    throw std::runtime_error("it is not a DRAM file of ctxmem, or its header is damaged");
  }
  if (header.version != kVersion) {
    throw std::runtime_error("it is damaged or from another release: its format has version " +
                             std::to_string(header.version) + ", and this release reads version " +
                             std::to_string(kVersion));
  }
  if (header.checksum != header.expected_checksum()) {
    throw std::runtime_error("its header is damaged");
  }
  if (header.arena_offset != unit()) {
    throw std::runtime_error("it was made on a file system with another page size");
  }
  if (header.arena_bytes != arena_bytes_) {
    throw std::runtime_error(
        "it was made for another size, dram = " + std::to_string(header.arena_bytes) +
        " bytes, not " + std::to_string(arena_bytes_));
  }
  arena_offset_ = header.arena_offset;
  return true;
}

// hugetlbfs has no write(), so the header goes through a mapping, with the magic last.
void ArenaFile::write_header() {
  arena_offset_ = unit();
  if (!allocate_file(file_.get(), 0, unit())) throw no_room_for(arena_bytes_ + 2 * unit());
  FileHeader header{kFileMagic, kVersion, 0, arena_offset_, arena_bytes_};
  header.checksum = header.expected_checksum();
  const auto magic = std::bit_cast<uint64_t>(std::exchange(header.magic, {}));
  const Mapping mapping = map(unit());
  std::memcpy(mapping.data(), &header, sizeof header);
  std::atomic_ref(*reinterpret_cast<uint64_t*>(mapping.data())).store(magic);
}

void ArenaFile::allocate_arena(bool is_new) {
  const struct stat found = status_of_file(file_.get());
  const size_t arena_end = arena_offset_ + round_up(arena_bytes_, unit());
  const size_t size = std::max<size_t>(arena_end + unit(), round_up(found.st_size, unit()));
  if (size - arena_end > kMaxRecordAreaBytes) throw std::runtime_error("its size is damaged");
  // A file is short or has holes if it is new, if its creation was cut short, or if it is damaged.
  const bool allocated = static_cast<size_t>(found.st_blocks) * 512 >= size;
  was_incomplete_ = !allocated && !is_new;
  resize_file(file_.get(), size);
  try {
    mapping_ = map(arena_end);
    map_record_area(size);
  } catch (const std::system_error& error) {
    // hugetlbfs sets pages aside when it maps them.
    if (error.code() == std::errc::not_enough_memory) throw no_room_for(size);
    throw;
  }
  if (!allocated) {
    if (!allocate_pages(mapping_.bytes(), file_.get(), 0, file_page_size_) ||
        !allocate_pages(record_area(), file_.get(), arena_end, file_page_size_)) {
      throw no_room_for(size);
    }
    return;
  }
  // The pages exist and only the page tables are missing, so the node need not wait for them.
  populator_ = std::jthread([this] {
    become_background_thread("ctxmem-pages");
    for (size_t at = 0; at < mapping_.size() && !closing_; at += unit()) {
      try_populate(mapping_.bytes().subspan(at, unit()));
    }
  });
}

void ArenaFile::map_record_area(uint64_t file_bytes) {
  record_bytes_ = file_bytes - mapping_.size();
  // Even blocks of the least size, each with a name of its own, stay within this.
  const size_t most =
      std::clamp(round_up(4 * arena_bytes_ + kGiB, unit()), record_bytes_, kMaxRecordAreaBytes);
  records_ = Mapping::reserve(most, unit());
  map_file(record_area(), file_.get(), mapping_.size(), MAP_SHARED);
}

bool ArenaFile::grow_record_area() {
  const uint64_t offset = mapping_.size() + record_bytes_;
  if (record_bytes_ == records_.size() || !allocate_file(file_.get(), offset, unit())) return false;
  const Bytes added = records_.bytes().subspan(record_bytes_, unit());
  try {
    map_file(added, file_.get(), offset, MAP_SHARED);
  } catch (const std::system_error&) {
    return false;
  }
  if (!allocate_pages(added, file_.get(), offset, file_page_size_)) return false;
  record_bytes_ += unit();
  return true;
}

}  // namespace ctxmem
