#include "index/entry_table.h"

#include "base/check.h"

namespace ctxmem {

// With the whole directory in use, even the fullest pages average under two thirds of kFull.
EntryTable::EntryTable(size_t max_entries, Rehash rehash)
    : rehash_(std::move(rehash)),
      directory_(std::bit_ceil(max_entries / 1024 + 2)),
      numbers_(directory_.size()),
      pages_(directory_.size()),
      states_(directory_.size()) {
  directory_[0] = &pages_[add_page(0)];
}

uint32_t EntryTable::add_page(uint16_t depth) {
  pages_.append();
  states_.append().depth = depth;
  return static_cast<uint32_t>(pages_.size() - 1);
}

void EntryTable::place(uint32_t page, uint64_t hash, EntryId id) {
  check(++states_[page].used <= kSlots * kBuckets);
  const Tag tag = tag_of(hash);
  for (size_t at = home(hash);; at = after(at)) {
    Bucket& bucket = pages_[page][at];
    if (const uint64_t empty = bucket.slots_with(0); empty != 0) {
      bucket.tags[first_of(empty)] = tag.byte;
      bucket.ids[first_of(empty)] = id | tag.above_id;
      return;
    }
    ++bucket.passed;
  }
}

void EntryTable::insert(uint64_t hash, EntryId id) {
  const PageState state = states_[number_of_page(hash)];
  if (state.used >= kFull && size_t{1} << state.depth < directory_.size()) split(hash);
  place(number_of_page(hash), hash, id);
}

void EntryTable::split(uint64_t hash) {
  const uint32_t old = number_of_page(hash);
  const uint32_t bit = 1U << states_[old].depth;
  if (bit > mask_) {
    std::copy_n(directory_.begin(), bit, directory_.begin() + bit);
    std::copy_n(numbers_.begin(), bit, numbers_.begin() + bit);
    mask_ = 2 * bit - 1;
  }
  moving_.resize(kSlots * kBuckets);
  size_t count = 0;
  for (Bucket& bucket : pages_[old]) {
    for (size_t slot = 0; slot < kSlots; ++slot) {
      moving_[count] = bucket.ids[slot] & kIdMask;
      count += bucket.tags[slot] != 0 ? 1 : 0;
    }
    bucket = {};
  }
  states_[old].used = 0;
  moving_hashes_.resize(count);
  rehash_(std::span(moving_).first(count), moving_hashes_);

  const std::array halves{old, add_page(++states_[old].depth)};
  for (size_t i = 0; i < count; ++i) {
    place(halves[(route_of(moving_hashes_[i]) & bit) != 0 ? 1 : 0], moving_hashes_[i], moving_[i]);
  }
  for (size_t at = route_of(hash) % bit + bit; at <= mask_; at += size_t{2} * bit) {
    directory_[at] = &pages_[halves[1]];
    numbers_[at] = halves[1];
  }
}

void EntryTable::erase(uint64_t hash, EntryId id) {
  const uint32_t page = number_of_page(hash);
  const Tag tag = tag_of(hash);
  --states_[page].used;
  for (size_t at = home(hash);; at = after(at)) {
    Bucket& bucket = pages_[page][at];
    for (uint64_t slots = bucket.slots_with(tag.byte); slots != 0; slots &= slots - 1) {
      if (bucket.ids[first_of(slots)] != (id | tag.above_id)) continue;
      bucket.tags[first_of(slots)] = 0;
      return;
    }
    check(bucket.passed-- > 0);
  }
}

}  // namespace ctxmem
