#pragma once

#include <utility>

#include "base/stable_array.h"

namespace ctxmem {

// Numbered records that never move. Unlike a Slab it takes no space for its list of unused ones,
// which it chains through their `links.later`. Record 0 stays blank.
template <typename Record>
class RecordPool {
 public:
  explicit RecordPool(size_t max_size) : records_(max_size + 1) { records_.append(); }

  Record& operator[](uint32_t id) { return records_[id]; }
  const Record& operator[](uint32_t id) const { return records_[id]; }
  size_t size() const { return size_; }

  // Returns the number of a blank record.
  uint32_t add() {
    ++size_;
    if (first_unused_ == 0) {
      records_.append();
      return static_cast<uint32_t>(records_.size() - 1);
    }
    const uint32_t id = std::exchange(first_unused_, records_[first_unused_].links.later);
    std::construct_at(&records_[id]);
    return id;
  }

  void remove(uint32_t id) {
    --size_;
    records_[id].links.later = std::exchange(first_unused_, id);
  }

 private:
  StableArray<Record> records_;
  uint32_t first_unused_ = 0;
  size_t size_ = 0;
};

}  // namespace ctxmem
