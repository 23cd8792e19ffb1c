#include "dram/arena.h"

#include <algorithm>

#include "base/check.h"

namespace ctxmem {

Arena::Arena(size_t capacity, int persistent_fd)
    : capacity_(round_down(capacity, kGranule)), file_(capacity_, persistent_fd) {
  list({capacity_, 0});
}

std::optional<Arena::Run> Arena::allocate_whole(size_t size) {
  if (spare_ && spare_->size == footprint(size)) return Run{std::exchange(spare_, {})->offset};
  list_spare();
  const auto best_fit = by_size_.lower_bound({footprint(size), 0});
  if (best_fit == by_size_.end()) return std::nullopt;
  return Run{take(*best_fit, footprint(size)).offset};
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
