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
  }

  size_t left() const { return left_; }

  // Requires size <= left().
  std::vector<Bytes> take(size_t size) {
    std::vector<Bytes> taken;
    for (left_ -= size; size > 0; size -= taken.back().size()) {
      const Bytes rest = ranges_.front().subspan(used_);
      taken.push_back(rest.first(std::min(size, rest.size())));
      used_ = size < rest.size() ? used_ + size : 0;
      if (size >= rest.size()) ranges_ = ranges_.subspan(1);
    }
    return taken;
  }

 private:
  std::span<const Bytes> ranges_;
  size_t used_ = 0;  // bytes already taken from the first range
  size_t left_ = 0;
};

}  // namespace ctxmem
