#pragma once

#include <algorithm>
#include <atomic>
#include <thread>

#include "base/system.h"

namespace ctxmem {

// The shared file in which the arena lies. Clients on this host may map it to read.
//
// A persistent file outlives the process. This comment specifies its layout in stored format 1.
// A unit is 2 MiB, or the file system's page size if that is larger. The file is a header area of
// one unit, the arena rounded up to units, and the record area. The record area says what lies in
// the arena, and grows with it; see record_formats.h. Integers are little-endian, and checksums are
// those of base/checksum.h.
//
//   Offset  Bytes        Field of the header area
//   0       8            CTXMEMDR
//   8       4            Version: 1
//   12      4            Checksum of the first 32 bytes, with this field as zero
//   16      8            The arena's offset
//   24      8            The arena's size
//   4,096   8            The number of records. A kill can leave it one too low.
//   8,192   2 x 524,304  Two copies of the policy's state
//
// A copy of the policy's state is a u32 checksum of what follows, a u32 length, a u64 serial and
// that many bytes. Of the copies that are intact, the one with the higher serial counts.
class ArenaFile {
 public:
  static constexpr uint32_t kVersion = 1;

  // With `persistent_fd` -1, it makes a file with no name, which ends with its last descriptor and
  // mapping. Otherwise it uses that file, which is empty or was used for an arena of this size; the
  // caller must keep other processes from doing the same. Throws std::runtime_error with a message
  // for the operator, and then leaves the contents of a file that was not empty as they were.
  explicit ArenaFile(size_t arena_bytes, int persistent_fd = -1);
  ~ArenaFile() { closing_ = true; }

  Bytes arena() const { return mapping_.bytes().subspan(arena_offset_, arena_bytes_); }
  // Where the arena starts in the file. It is a multiple of the file's page size.
  uint64_t arena_offset() const { return arena_offset_; }
  // For clients. It cannot be mapped for writing.
  int read_only_fd() const { return read_only_.get(); }

  bool persistent() const { return arena_offset_ > 0; }

  // The rest is for persistent files only.

  // Whether an earlier process has used the file.
  bool was_used() const { return was_used_; }
  // Whether the file had lost its end or some of its pages. They have been replaced by zeros.
  bool was_incomplete() const { return was_incomplete_; }

  // The part of the header area that the file's user may fill. It starts as zeros.
  Bytes header_space() const { return mapping_.bytes().subspan(kHeaderBytes, kHeaderSpace); }
  // Growing leaves the record area at its address. Only one thread at a time may call these two.
  Bytes record_area() const { return records_.bytes().first(record_bytes_); }
  // Returns false if there is no memory for more.
  bool grow_record_area();

  static constexpr size_t kHeaderBytes = 4 * kKiB;
  static constexpr size_t kHeaderSpace = kHugePageBytes - kHeaderBytes;
  static constexpr size_t kMaxRecordAreaBytes = 128 * kGiB;

 private:
  bool create_anonymous(bool hugetlb);
  void open_persistent();
  bool read_header();
  void write_header();
  bool is_blank() const;
  void allocate_arena(bool is_new);
  void map_record_area(uint64_t file_bytes);
  Mapping map(size_t size) const;
  size_t unit() const { return std::max(kHugePageBytes, file_page_size_); }

  size_t arena_bytes_;
  uint64_t arena_offset_ = 0;
  size_t file_page_size_ = page_size();
  Fd file_;
  Fd read_only_;
  Mapping mapping_;  // from the start of the file to the record area
  Mapping records_;
  size_t record_bytes_ = 0;
  bool was_used_ = false;
  bool was_incomplete_ = false;
  std::atomic<bool> closing_ = false;
  std::jthread populator_;  // It is declared last, so it ends before the mappings go.
};

}  // namespace ctxmem
