#include "index/entry_table.h"

#include "base/check.h"

namespace ctxmem {

// With every pointer in use, even the fullest pages average under two thirds of kFull.
EntryTable::EntryTable(size_t max_entries, Rehash rehash)
    : rehash_(std::move(rehash)),
      directory_(std::bit_ceil(max_entries / 1024 + 2)),
      pages_(directory_.size()) {
  directory_[0] = &pages_.append();
}

void EntryTable::Page::place(uint64_t hash, EntryId id) {
  check(++used <= kSlots * kBuckets);
  const Tag tag = tag_of(hash);
  for (size_t at = home(hash);; at = after(at)) {
    Bucket& bucket = buckets[at];
    if (const uint64_t empty = bucket.slots_with(0); empty != 0) {
      bucket.tags[first_of(empty)] = tag.byte;
      bucket.ids[first_of(empty)] = id | tag.above_id;
      return;
    }
    ++bucket.passed;
  }
}

void EntryTable::insert(uint64_t hash, EntryId id) {
  const Page& page = page_of(hash);
  if (page.used >= kFull && size_t{1} << page.depth < directory_.size()) split(hash);
  page_of(hash).place(hash, id);
}

void EntryTable::split(uint64_t hash) {
  Page& old = page_of(hash);
  const uint32_t bit = 1U << old.depth;
  if (bit > mask_) {
    std::copy_n(directory_.begin(), bit, directory_.begin() + bit);
    mask_ = 2 * bit - 1;
  }
  moving_.resize(kSlots * kBuckets + 1);
  size_t count = 0;
  for (Bucket& bucket : old.buckets) {
    for (size_t slot = 0; slot < kSlots; ++slot) {
      moving_[count] = bucket.ids[slot] & kIdMask;
      count += bucket.tags[slot] != 0 ? 1 : 0;
    }
    bucket = {};
  }
  old.used = 0;
  moving_hashes_.resize(count);
  rehash_(std::span(moving_).first(count), moving_hashes_);

  const std::array halves{&old, &pages_.append()};
  halves[1]->depth = ++old.depth;
  for (size_t i = 0; i < count; ++i) {
    halves[(route_of(moving_hashes_[i]) & bit) != 0 ? 1 : 0]->place(moving_hashes_[i], moving_[i]);
  }
  for (size_t at = route_of(hash) % bit + bit; at <= mask_; at += size_t{2} * bit) {
    directory_[at] = halves[1];
  }
}

void EntryTable::erase(uint64_t hash, EntryId id) {
  Page& page = page_of(hash);
  const Tag tag = tag_of(hash);
  --page.used;
  for (size_t at = home(hash);; at = after(at)) {
    Bucket& bucket = page.buckets[at];
    for (uint64_t slots = bucket.slots_with(tag.byte); slots != 0; slots &= slots - 1) {
      if (bucket.ids[first_of(slots)] != (id | tag.above_id)) continue;
      bucket.tags[first_of(slots)] = 0;
      return;
    }
    check(bucket.passed-- > 0);
  }
}

}  // namespace ctxmem
