#pragma once

#include <memory>
#include <vector>

#include "base/bytes.h"
#include "base/check.h"

namespace ctxmem {

// An array that grows one chunk at a time. Elements never move, so growth takes constant
// time, and a thread that knows an element's number may use it while another thread appends.
template <typename T>
class StableArray {
 public:
  explicit StableArray(size_t max_size) : chunks_(max_size / kChunk + 1) {}
  StableArray(const StableArray&) = delete;
  StableArray& operator=(const StableArray&) = delete;
  ~StableArray() {
    for (size_t at = 0; at < size_; ++at) std::destroy_at(&(*this)[at]);
  }

  T& operator[](size_t at) { return chunks_[at / kChunk].get()[at % kChunk]; }
  const T& operator[](size_t at) const { return chunks_[at / kChunk].get()[at % kChunk]; }
  size_t size() const { return size_; }

  // Only the new element is constructed, so a chunk's pages are faulted in one at a time.
  T& append() {
    check(size_ / kChunk < chunks_.size());
    if (size_ % kChunk == 0) chunks_[size_ / kChunk].reset(std::allocator<T>().allocate(kChunk));
    return *std::construct_at(&(*this)[size_++]);
  }

 private:
  // Large enough that malloc maps each chunk by itself, and leaves no holes between them.
  static constexpr size_t kChunk = std::bit_floor(2 * kMiB / sizeof(T));
  struct Deallocate {
    void operator()(T* chunk) const { std::allocator<T>().deallocate(chunk, kChunk); }
  };

  std::vector<std::unique_ptr<T, Deallocate>> chunks_;
  size_t size_ = 0;
};

// A StableArray whose elements can be given back, and whose numbers are then used again.
template <typename T>
class Slab {
 public:
  explicit Slab(size_t max_size) : cells_(max_size + 1) { cells_.append(); }

  T& operator[](uint32_t id) { return cells_[id].value; }
  const T& operator[](uint32_t id) const { return cells_[id].value; }

  // Returns a number above 0.
  uint32_t insert(T value) {
    uint32_t id = first_unused_;
    if (id == 0) {
      id = static_cast<uint32_t>(cells_.size());
      cells_.append();
    }
    first_unused_ = cells_[id].next_unused;
    cells_[id].value = std::move(value);
    return id;
  }

  void erase(uint32_t id) {
    cells_[id].next_unused = first_unused_;
    first_unused_ = id;
  }

 private:
  struct Cell {
    T value{};
    uint32_t next_unused = 0;
  };

  StableArray<Cell> cells_;
  uint32_t first_unused_ = 0;
};

}  // namespace ctxmem
