#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "base/mutex.h"
#include "dram/arena_file.h"

namespace ctxmem {

// Byte strings in the record area of a persistent ArenaFile. Each change takes effect with a single
// store, so a process that is killed at any instruction leaves every record whole or absent.
//
// A record lies in a list of slots and has a checksum. It also has a stamp, a small number that can
// be changed in place. Except where a method says otherwise, the table is not thread-safe.
class RecordTable {
 public:
  // The number of the record's first slot, which is below 2^31.
  using Id = uint32_t;
  static constexpr Id kNone = 0;
  // The user gives meaning to kinds from this one up.
  static constexpr uint32_t kFirstKind = 2;
  static constexpr int kStampBits = 48;
  static constexpr size_t kSlotBytes = 80;
  static constexpr size_t kBodyBytes = 56;

  struct Record {
    Id id;
    uint32_t kind;
    uint64_t stamp;
    ConstBytes body;  // valid only during the visit
  };

  explicit RecordTable(ArenaFile& file);

  // Must be called once, before any change. Visits each whole record, and erases everything else.
  // Returns how many records were lost to damage.
  uint64_t load(const std::function<void(const Record&)>& visit);

  // Thread-safe. Grows the file ahead of that many new slots, so that add() rarely has to.
  void make_room(size_t slots);

  // Returns kNone if the file cannot grow.
  Id add(uint32_t kind, uint64_t stamp, ConstBytes body);
  // Also overwrites the record's bytes.
  void erase(Id id);
  // The first kBodyBytes of the record's body.
  ConstBytes body_start(Id id) const { return slots_[id].body; }
  size_t capacity() const { return capacity_; }
  // These two may run beside each other on several threads.
  uint64_t stamp(Id id) const;
  void set_stamp(Id id, uint64_t stamp);

 private:
  struct Slot {
    uint32_t kind;
    uint32_t checksum;
    uint32_t length;
    Id next;  // the record's next slot, or the next free one
    uint64_t stamp;
    std::array<std::byte, kBodyBytes> body;
  };
  static_assert(sizeof(Slot) == kSlotBytes);

  bool read(Id id, std::vector<bool>& in_use, std::vector<std::byte>& body) const;
  size_t spare_slots() const { return capacity_ - used_.load(std::memory_order_relaxed); }
  Id take_slot();
  void free_slot(Id id);
  void count_records(int change);

  ArenaFile& file_;
  Slot* slots_;
  // It lies in the file, and never exceeds the number of whole records. A shortfall shows damage.
  uint64_t& record_count_;
  Mutex growing_;
  std::atomic<size_t> capacity_;
  std::atomic<size_t> used_ = 1;         // Slot 0 is never handed out.
  std::atomic<bool> exhausted_ = false;  // The last attempt to grow has failed.
  Id first_free_ = kNone;
  Id end_ = 0;  // Slots from here on are free too, and are not listed. It is 0 until load().
};

}  // namespace ctxmem
