#pragma once

#include <algorithm>
#include <vector>

#include "base/bytes.h"

namespace ctxmem {

// Hands out a list of ranges as one stream of bytes. The list must outlive it.
class RangeCursor {
 public:
  explicit RangeCursor(std::span<const Bytes> ranges) : ranges_(ranges) {
    for (const Bytes range : ranges) left_ += range.size();
    take_front(0);
  }

  size_t left() const { return left_; }
  // The next bytes that are contiguous. They are empty only at the end.
  Bytes front() const { return front_; }

  // Requires size <= front().size().
  Bytes take_front(size_t size) {
    const Bytes taken = front_.first(size);
    front_ = front_.subspan(size);
    left_ -= size;
    for (; front_.empty() && !ranges_.empty(); ranges_ = ranges_.subspan(1)) {
      front_ = ranges_.front();
    }
    return taken;
  }

  // These three require that so many bytes are left.
  std::vector<Bytes> take(size_t size) {
    std::vector<Bytes> taken;
    for (; size > 0; size -= taken.back().size()) taken.push_back(take_at_most(size));
    return taken;
  }
  void skip(size_t size) {
    while (size > 0) size -= take_at_most(size).size();
  }
  void read(Bytes out) {
    for (auto to = out.begin(); to != out.end();) {
      to = std::ranges::copy(take_at_most(out.end() - to), to).out;
    }
  }

 private:
  Bytes take_at_most(size_t size) { return take_front(std::min(size, front_.size())); }

  Bytes front_;
  std::span<const Bytes> ranges_;  // those after the front
  size_t left_ = 0;
};

}  // namespace ctxmem
