#include "dram/arena.h"

#include <algorithm>

#include "base/check.h"

namespace ctxmem {
namespace {

// Puts cannot use memory while it is being zeroed, so a step takes only this share of the arena.
constexpr size_t kZeroedShare = 256;
constexpr size_t kMostZeroedBytes = 4 * kMiB;
constexpr size_t kLargestRegion = 64 * kKiB;
constexpr size_t kZeroingSearches = 64;
constexpr size_t kRegionsPerSearch = 4096;

}  // namespace

Arena::Arena(size_t capacity, int persistent_fd)
    : capacity_(round_down(capacity, kGranule)),
      file_(capacity_, persistent_fd),
      region_bytes_(std::clamp(footprint(capacity_ / kZeroedShare), kGranule, kLargestRegion)),
      unzeroed_(capacity_ / region_bytes_ + 1, file_.was_used() ? 1 : 0) {
  list({capacity_, 0});
}

std::optional<Arena::Run> Arena::allocate_whole(size_t size) {
  Range range{};
  if (spare_ && spare_->size == footprint(size)) {
    range = *std::exchange(spare_, {});
  } else {
    list_spare();
    const auto best_fit = by_size_.lower_bound({footprint(size), 0});
    if (best_fit == by_size_.end()) return std::nullopt;
    range = take(*best_fit, footprint(size));
  }
  zero_padding(range, size);
  return Run{range.offset};
}

// The block does not overwrite its padding, where an earlier block's bytes would outlive a purge.
void Arena::zero_padding(Range last_piece, size_t size) {
  const Bytes piece = memory().subspan(last_piece.offset, last_piece.size);
  std::ranges::fill(piece.last(footprint(size) - size), std::byte{0});
}

Arena::Run Arena::allocate_pieces(size_t size) {
  list_spare();
  check(footprint(size) <= listed_bytes_);
  std::vector<Range> pieces;
  for (size_t left = footprint(size); left > 0; left -= pieces.back().size) {
    const auto best_fit = by_size_.lower_bound({left, 0});
    const Range range = best_fit != by_size_.end() ? *best_fit : *by_size_.rbegin();
    pieces.push_back(take(range, std::min<size_t>(left, range.size)));
  }
  zero_padding(pieces.back(), size);
  return add_piece_list(std::move(pieces));
}

void Arena::occupy(std::span<const Range> ranges) {
  list_spare();
  check(listed_bytes_ == capacity_);
  unlist({capacity_, 0});
  uint64_t end = 0;
  for (const Range range : ranges) {
    check(range.offset >= end && range.offset + range.size <= capacity_);
    if (range.offset > end) list({range.offset - end, end});
    end = range.offset + range.size;
  }
  if (end < capacity_) list({capacity_ - end, end});
}

Arena::Run Arena::run_of(std::span<const Range> pieces) {
  return pieces.size() == 1 ? Run{pieces[0].offset}
                            : add_piece_list({pieces.begin(), pieces.end()});
}

Arena::Run Arena::add_piece_list(std::vector<Range> pieces) {
  if (unused_piece_lists_.empty()) {
    unused_piece_lists_.push_back(piece_lists_.size());
    piece_lists_.emplace_back();
  }
  const uint64_t number = unused_piece_lists_.back();
  unused_piece_lists_.pop_back();
  piece_lists_[number] = std::move(pieces);
  return Run{number | kInPieces};
}

void Arena::free(Run run, size_t size) {
  const auto value = static_cast<uint64_t>(run);
  if ((value & kInPieces) == 0) {
    mark_unzeroed({footprint(size), value});
  } else {
    for (const Range piece : piece_lists_[value & ~kInPieces]) mark_unzeroed(piece);
  }
  free_zeroed(run, size);
}

void Arena::mark_unzeroed(Range range) {
  const size_t first = range.offset / region_bytes_;
  std::fill_n(&unzeroed_[first], (range.offset + range.size - 1) / region_bytes_ + 1 - first, 1);
}

// The cursor always stands at the start of a region, and a region's ranges are taken all together.
std::vector<Arena::Range> Arena::take_unzeroed(uint64_t& cursor) {
  list_spare();
  const auto first_ending_after = [&](uint64_t offset) {
    const auto next = size_at_offset_.upper_bound(offset);
    if (next == size_at_offset_.begin()) return next;
    const auto before = std::prev(next);
    return before->first + before->second > offset ? before : next;
  };
  std::vector<Range> taken;
  const size_t most_bytes = std::min(capacity_ / kZeroedShare, kMostZeroedBytes);
  for (size_t bytes = 0, searches = 0;
       cursor < capacity_ && bytes <= most_bytes && searches < kZeroingSearches; ++searches) {
    auto range = first_ending_after(cursor);
    if (range == size_at_offset_.end()) {
      cursor = capacity_;
      break;
    }
    const size_t region = std::max(cursor, range->first) / region_bytes_;
    if (std::exchange(unzeroed_[region], 0) == 0) {
      const auto flags = std::span(unzeroed_).subspan(region);
      const auto near = flags.first(std::min(flags.size(), kRegionsPerSearch));
      const size_t next = region + (std::ranges::find(near, 1) - near.begin());
      cursor = std::min(capacity_, next * region_bytes_);
      continue;
    }
    const uint64_t start = region * region_bytes_;
    cursor = std::min(capacity_, start + region_bytes_);
    for (; range != size_at_offset_.end() && range->first < cursor; ++searches) {
      const auto [offset, size] = *range++;
      const uint64_t first = std::max(start, offset);
      const uint64_t end = std::min(cursor, offset + size);
      unlist({size, offset});
      if (offset < first) list({first - offset, offset});
      if (end < offset + size) list({offset + size - end, end});
      taken.push_back({end - first, first});
      bytes += end - first;
    }
  }
  return taken;
}

void Arena::free_zeroed(Run run, size_t size) {
  const auto value = static_cast<uint64_t>(run);
  if ((value & kInPieces) == 0) {
    list_spare();
    spare_ = {footprint(size), value};
    return;
  }
  for (const Range piece : std::exchange(piece_lists_[value & ~kInPieces], {})) give_back(piece);
  unused_piece_lists_.push_back(value & ~kInPieces);
}

void Arena::locate(Run run, size_t size, std::vector<Bytes>& out) const {
  const auto value = static_cast<uint64_t>(run);
  if ((value & kInPieces) == 0) return out.push_back(memory().subspan(value, size));
  for (const Range piece : piece_lists_[value & ~kInPieces]) {
    out.push_back(memory().subspan(piece.offset, std::min<size_t>(piece.size, size)));
    size -= out.back().size();
  }
}

Arena::Range Arena::take(Range free_range, size_t size) {
  unlist(free_range);
  if (free_range.size > size) list({free_range.size - size, free_range.offset + size});
  return {size, free_range.offset};
}

void Arena::give_back(Range range) {
  auto neighbour = size_at_offset_.find(range.offset + range.size);
  if (neighbour != size_at_offset_.end()) {
    range.size += neighbour->second;
    unlist({neighbour->second, neighbour->first});
  }
  neighbour = size_at_offset_.upper_bound(range.offset);
  if (neighbour != size_at_offset_.begin()) {
    const auto [offset, size] = *--neighbour;
    check(offset + size <= range.offset);
    if (offset + size == range.offset) {
      unlist({size, offset});
      range = {size + range.size, offset};
    }
  }
  list(range);
}

void Arena::list_spare() {
  if (spare_) give_back(*std::exchange(spare_, {}));
}

void Arena::list(Range range) {
  by_size_.insert(range);
  size_at_offset_.emplace(range.offset, range.size);
  listed_bytes_ += range.size;
}

void Arena::unlist(Range range) {
  by_size_.erase(range);
  size_at_offset_.erase(range.offset);
  listed_bytes_ -= range.size;
}

}  // namespace ctxmem
