#pragma once

#include <array>
#include <atomic>
#include <vector>

#include "base/stable_array.h"

namespace ctxmem {

// Maps 32-bit hashes to ids above 0. The caller keeps the keys, and tells equal hashes apart.
//
// It uses extendible hashing: the low bits of a hash choose a small page, and a page that is three
// quarters full splits in two. So no insert moves more than one page, whatever the table's size.
//
// Only one thread may change it at a time. A find() that runs beside a change is safe, but may
// overlook an id.
class HashTable {
 public:
  explicit HashTable(size_t max_ids);

  // Returns the first id with this hash for which matches(id) holds, or 0.
  template <typename Matches>
  uint32_t find(uint32_t hash, Matches matches) const {
    const Page& page = page_of(hash);
    for (size_t at = home(hash);; at = after(at)) {
      const Slot slot = page.get(at);
      if (slot.id == 0 || (slot.hash == hash && matches(slot.id))) return slot.id;
    }
  }

  void prefetch(uint32_t hash) const { __builtin_prefetch(&page_of(hash).slots[home(hash)]); }
  void insert(uint32_t hash, uint32_t id);
  // Requires that it is there.
  void erase(uint32_t hash, uint32_t id);

 private:
  static constexpr uint32_t kSlotBits = 12;
  static constexpr size_t kSlots = size_t{1} << kSlotBits;

  struct alignas(8) Slot {
    uint32_t hash;
    uint32_t id;
  };

  // Linear probing.
  struct Page {
    Slot get(size_t at) const { return slots[at].load(std::memory_order_acquire); }
    void set(size_t at, Slot slot) { slots[at].store(slot, std::memory_order_release); }
    void place(Slot slot);

    std::array<std::atomic<Slot>, kSlots> slots{};
    uint32_t used = 0;
    uint32_t depth = 0;  // how many low bits all of its hashes share
  };

  static size_t home(uint32_t hash) { return hash >> (32 - kSlotBits); }
  static size_t after(size_t at) { return (at + 1) % kSlots; }
  Page& page_of(uint32_t hash) const {
    return *directory_[hash & mask_.load(std::memory_order_acquire)].load(
        std::memory_order_acquire);
  }
  void split(uint32_t hash);

  std::vector<std::atomic<Page*>> directory_;  // only its first mask_ + 1 pointers are in use
  std::atomic<uint32_t> mask_ = 0;
  StableArray<Page> pages_;
};

}  // namespace ctxmem
