#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "dram/arena_file.h"

namespace ctxmem {

// The memory that holds payloads. There are no size classes, and a block may lie in several
// pieces, so any free byte can serve any block. Not thread-safe.
class Arena {
 public:
  // Names one allocation: its offset, or the number of its list of pieces.
  enum class Run : uint64_t {};

  static constexpr size_t kGranule = 64;
  static constexpr size_t footprint(size_t size) { return round_up(size, kGranule); }

  struct Range {
    uint64_t size;
    uint64_t offset;
    auto operator<=>(const Range&) const = default;
  };

  // See ArenaFile for `persistent_fd`.
  explicit Arena(size_t capacity, int persistent_fd = -1);

  std::optional<Run> allocate_whole(size_t size);
  // Takes the largest free ranges. Requires footprint(size) <= free_bytes().
  Run allocate_pieces(size_t size);
  void free(Run run, size_t size);

  // Free memory keeps the bytes of the blocks that have left it, and a purge must erase those too.
  // This allocates the next such ranges at or behind `cursor`, for the caller to zero and give to
  // free_zeroed(). It does a bounded amount of work, and is finished once `cursor` is capacity().
  std::vector<Range> take_unzeroed(uint64_t& cursor);
  void free_zeroed(Run run, size_t size);

  // These two bring back the allocations of an earlier process. The first marks all their pieces as
  // taken: it requires an empty arena, and ranges in order of offset that do not overlap. The
  // second then names the allocation that consists of some of those pieces.
  void occupy(std::span<const Range> ranges);
  Run run_of(std::span<const Range> pieces);

  // Appends where the run's `size` bytes lie.
  void locate(Run run, size_t size, std::vector<Bytes>& out) const;

  const ArenaFile& file() const { return file_; }
  ArenaFile& file() { return file_; }
  Bytes memory() const { return file_.arena(); }
  size_t capacity() const { return capacity_; }
  size_t free_bytes() const { return listed_bytes_ + (spare_ ? spare_->size : 0); }

 private:
  static constexpr uint64_t kInPieces = uint64_t{1} << 63;

  Run add_piece_list(std::vector<Range> pieces);
  Range take(Range free_range, size_t size);
  void give_back(Range range);
  void mark_unzeroed(Range range);
  void zero_padding(Range last_piece, size_t size);
  void list_spare();
  void list(Range range);
  void unlist(Range range);

  size_t capacity_;
  ArenaFile file_;
  // For each region of that size, whether its free ranges may hold anything but zeros.
  size_t region_bytes_;
  std::vector<uint8_t> unzeroed_;
  size_t listed_bytes_ = 0;
  // The range that was freed last stays off the lists, because under eviction the next block
  // usually has the same size and takes it again.
  std::optional<Range> spare_;
  // Both lists hold all other free ranges. No two of those ranges touch.
  std::set<Range> by_size_;
  std::map<uint64_t, uint64_t> size_at_offset_;
  std::vector<std::vector<Range>> piece_lists_;
  std::vector<uint64_t> unused_piece_lists_;
};

}  // namespace ctxmem
