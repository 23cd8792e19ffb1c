#include "index/hash_table.h"

#include <bit>

#include "base/check.h"

namespace ctxmem {

// Pages are at least three eighths full when they are made. The rest allows for uneven hashes.
HashTable::HashTable(size_t max_ids)
    : directory_(std::bit_ceil(max_ids / (kSlots / 4) + 2)), pages_(directory_.size()) {
  directory_[0] = &pages_.append();
}

void HashTable::Page::place(Slot slot) {
  check(++used < kSlots);
  size_t at = home(slot.hash);
  while (get(at).id != 0) at = after(at);
  set(at, slot);
}

void HashTable::insert(uint32_t hash, uint32_t id) {
  const Page& page = page_of(hash);
  if (page.used >= kSlots / 4 * 3 && size_t{1} << page.depth < directory_.size()) split(hash);
  page_of(hash).place({hash, id});
}

void HashTable::split(uint32_t hash) {
  Page& old = page_of(hash);
  const uint32_t bit = 1U << old.depth;
  if (bit > mask_) {
    for (size_t at = 0; at < bit; ++at) {
      directory_[bit + at].store(directory_[at].load(), std::memory_order_release);
    }
    mask_ = 2 * bit - 1;
  }
  Page& sibling = pages_.append();
  sibling.depth = ++old.depth;

  // Starting behind an empty slot, each id that stays can only move back towards its home.
  size_t first = 0;
  while (old.get(first).id != 0) ++first;
  for (size_t at = after(first); at != first; at = after(at)) {
    const Slot slot = old.get(at);
    if (slot.id == 0) continue;
    old.set(at, {});
    --old.used;
    ((slot.hash & bit) != 0 ? sibling : old).place(slot);
  }
  for (size_t at = hash % bit + bit; at <= mask_; at += 2 * bit) directory_[at] = &sibling;
}

void HashTable::erase(uint32_t hash, uint32_t id) {
  Page& page = page_of(hash);
  size_t hole = home(hash);
  for (; page.get(hole).id != id || page.get(hole).hash != hash; hole = after(hole)) {
    check(page.get(hole).id != 0);
  }
  // Later slots move back over the hole, unless that would put them before their home.
  for (size_t at = after(hole); page.get(at).id != 0; at = after(at)) {
    if ((at - home(page.get(at).hash)) % kSlots >= (at - hole) % kSlots) {
      page.set(hole, page.get(at));
      hole = at;
    }
  }
  page.set(hole, {});
  --page.used;
}

}  // namespace ctxmem
