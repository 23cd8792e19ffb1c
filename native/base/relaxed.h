#pragma once

#include <atomic>

namespace ctxmem {

// A value that several threads may read and write at once, where a lost update does no harm. It
// orders no other memory access, and unlike std::atomic it can be copied.
template <typename T>
class Relaxed {
 public:
  Relaxed(T value = {}) : value_(value) {}
  Relaxed(const Relaxed& other) : value_(T{other}) {}
  Relaxed& operator=(const Relaxed& other) {
    if (this != &other) value_.store(other, std::memory_order_relaxed);
    return *this;
  }
  ~Relaxed() = default;

  operator T() const { return value_.load(std::memory_order_relaxed); }

  // Writes only a new value, so that cores which all write the same one can share its cache line.
  void update(T value) {
    if (T{*this} != value) value_.store(value, std::memory_order_relaxed);
  }

 private:
  std::atomic<T> value_;
};

}  // namespace ctxmem
