#include "dram/record_table.h"

#include <algorithm>
#include <cstring>

#include "base/check.h"
#include "base/checksum.h"
#include "base/hash.h"

namespace ctxmem {
namespace {

constexpr uint32_t kFreeSlot = 0;
constexpr uint32_t kContinuation = 1;
constexpr uint64_t kStampMask = (uint64_t{1} << RecordTable::kStampBits) - 1;
// Callers of make_room do not know of each other, so each leaves this much for the rest.
constexpr size_t kHeadroomSlots = 16384;

// The process may be killed between any two instructions, but the stores of those that have run
// all reach the file. So it is enough that the compiler keeps the stores in order.
template <typename T>
void store_in_order(T& place, T value) {
  std::atomic_signal_fence(std::memory_order_seq_cst);
  std::atomic_ref(place).store(value, std::memory_order_relaxed);
  std::atomic_signal_fence(std::memory_order_seq_cst);
}

// A stamp carries its own check in its upper bits, so that one store can change both.
uint64_t checked_stamp(uint64_t stamp) {
  return stamp | (((stamp + 1) * kGoldenRatio) & ~kStampMask);
}

// Covering the id and the kind exposes a record that was copied to another slot.
uint32_t record_checksum(RecordTable::Id id, uint32_t kind, ConstBytes body) {
  return Checksum(id).add(body).value() ^ kind;
}

size_t slots_for(size_t length) {
  return std::max<size_t>(1, round_up(length, RecordTable::kBodyBytes) / RecordTable::kBodyBytes);
}

}  // namespace

RecordTable::RecordTable(ArenaFile& file)
    : file_(file),
      slots_(reinterpret_cast<Slot*>(file.record_area().data())),
      record_count_(*reinterpret_cast<uint64_t*>(file.header_space().data())),
      capacity_(file.record_area().size() / sizeof(Slot)) {
  static_assert(ArenaFile::kMaxRecordAreaBytes / sizeof(Slot) < Id{1} << 31);
}

// Trusts nothing in the slots. If the record is whole, it marks them as in use.
bool RecordTable::read(Id id, std::vector<bool>& in_use, std::vector<std::byte>& body) const {
  const Slot& head = slots_[id];
  if (slots_for(head.length) > in_use.size()) return false;
  body.clear();
  size_t taken = 0;
  Id at = id;
  // Marking each slot at once ends a list that damage has turned into a ring.
  for (; at != kNone && at < in_use.size() && !in_use[at]; at = slots_[at].next, ++taken) {
    if (taken > 0 && slots_[at].kind != kContinuation) break;
    in_use[at] = true;
    body.insert(body.end(), slots_[at].body.begin(), slots_[at].body.end());
  }
  if (at == kNone && taken == slots_for(head.length)) {
    body.resize(head.length);
    if (head.checksum == record_checksum(id, head.kind, body) &&
        head.stamp == checked_stamp(head.stamp & kStampMask)) {
      return true;
    }
  }
  for (at = id; taken > 0; at = slots_[at].next, --taken) in_use[at] = false;
  return false;
}

uint64_t RecordTable::load(const std::function<void(const Record&)>& visit) {
  std::vector<bool> in_use(capacity_);
  std::vector<std::byte> body;
  uint64_t whole = 0;
  uint64_t broken = 0;
  for (Id id = 1; id < in_use.size(); ++id) {
    if (slots_[id].kind < kFirstKind) continue;
    if (!read(id, in_use, body)) {
      ++broken;
      continue;
    }
    ++whole;
    visit({id, slots_[id].kind, slots_[id].stamp & kStampMask, body});
  }
  // What a kill left of a record may hold a name, so every slot that is not in use is cleared.
  end_ = static_cast<Id>(in_use.size());
  used_ = end_;
  for (Id id = end_ - 1; id > 0; --id) {
    if (!in_use[id]) free_slot(id);
  }
  // The count itself may be what is damaged, so the result is kept within what is possible.
  const uint64_t missing =
      std::min<uint64_t>(record_count_ - std::min(record_count_, whole), INT32_MAX);
  store_in_order(record_count_, whole);
  return std::max(broken, missing);
}

void RecordTable::make_room(size_t slots) {
  if (spare_slots() >= slots + kHeadroomSlots) return;
  const MutexLock lock(growing_);
  while (spare_slots() < slots + kHeadroomSlots) {
    exhausted_ = !file_.grow_record_area();
    if (exhausted_) return;
    capacity_ = file_.record_area().size() / sizeof(Slot);
  }
}

RecordTable::Id RecordTable::take_slot() {
  used_.store(used_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  return first_free_ != kNone ? std::exchange(first_free_, slots_[first_free_].next) : end_++;
}

void RecordTable::free_slot(Id id) {
  store_in_order(slots_[id].kind, kFreeSlot);
  slots_[id] = {kFreeSlot, 0, 0, std::exchange(first_free_, id), 0, {}};
  used_.store(used_.load(std::memory_order_relaxed) - 1, std::memory_order_relaxed);
}

void RecordTable::count_records(int change) {
  store_in_order(record_count_, record_count_ + change);
}

RecordTable::Id RecordTable::add(uint32_t kind, uint64_t stamp, ConstBytes body) {
  check(end_ > 0);
  debug_check(kind >= kFirstKind && stamp <= kStampMask);
  const size_t count = slots_for(body.size());
  if (spare_slots() < count && !exhausted_) make_room(count);
  if (spare_slots() < count) return kNone;
  Id id = kNone;
  for (size_t i = count; i-- > 0;) {
    const Id next = std::exchange(id, take_slot());
    const ConstBytes rest = body.subspan(i * kBodyBytes);
    std::ranges::copy(rest.first(std::min(rest.size(), kBodyBytes)), slots_[id].body.begin());
    slots_[id].next = next;
    slots_[id].kind = kContinuation;
  }
  Slot& head = slots_[id];
  head.checksum = record_checksum(id, kind, body);
  head.length = static_cast<uint32_t>(body.size());
  head.stamp = checked_stamp(stamp);
  store_in_order(head.kind, kind);
  count_records(1);
  return id;
}

void RecordTable::erase(Id id) {
  count_records(-1);
  while (id != kNone) {
    check(id < end_ && slots_[id].kind != kFreeSlot);
    free_slot(std::exchange(id, slots_[id].next));
  }
}

uint64_t RecordTable::stamp(Id id) const {
  return std::atomic_ref(slots_[id].stamp).load(std::memory_order_relaxed) & kStampMask;
}

void RecordTable::set_stamp(Id id, uint64_t stamp) {
  debug_check(stamp <= kStampMask);
  store_in_order(slots_[id].stamp, checked_stamp(stamp));
}

}  // namespace ctxmem
