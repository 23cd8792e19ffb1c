#pragma once

#include <array>
#include <bit>
#include <cstring>
#include <functional>
#include <span>
#include <vector>

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "base/mutex.h"
#include "base/stable_array.h"
#include "index/entry.h"

namespace ctxmem {

// Maps 64-bit hashes to entries, in five bytes a slot. The caller keeps the keys, and tells equal
// hashes apart. Unlike a HashTable, it may not be read while it changes.
//
// It uses extendible hashing: a hash chooses a small page, and a page that is four fifths full
// splits in two. So no insert moves more than one page, whatever the table's size. Within a page an
// id goes to the first bucket with room, from its home on. A slot keeps only 11 bits of the hash,
// so a split asks the caller for the hashes again.
class EntryTable {
 public:
  static constexpr size_t kSlots = 12;

  // One cache line.
  struct alignas(64) Bucket {
    // Has one bit for each slot with that tag, for first_of().
    uint64_t slots_with(uint8_t tag) const {
#if defined(__SSE2__)
      const __m128i all = _mm_load_si128(reinterpret_cast<const __m128i*>(this));
      const int equal =
          _mm_movemask_epi8(_mm_cmpeq_epi8(all, _mm_set1_epi8(static_cast<char>(tag))));
      return static_cast<uint64_t>(equal) & ((1U << kSlots) - 1);
#else
      constexpr uint64_t kOnes = 0x0101010101010101;
      constexpr uint64_t kLow = 0x7f * kOnes;
      const auto zero_bytes = [](uint64_t x) { return ~(((x & kLow) + kLow) | x | kLow); };
      uint64_t first = 0;
      uint32_t rest = 0;
      std::memcpy(&first, tags.data(), sizeof first);
      std::memcpy(&rest, &tags[sizeof first], sizeof rest);
      return zero_bytes(first ^ tag * kOnes) |
             static_cast<uint32_t>(zero_bytes(rest ^ tag * kOnes)) >> 4;
#endif
    }

    std::array<uint8_t, kSlots> tags{};
    uint32_t passed = 0;  // ids that found it full, and lie further on
    std::array<uint32_t, kSlots> ids{};
  };

  // Fills in the hash of each id.
  using Rehash = std::function<void(std::span<const EntryId> ids, std::span<uint64_t> hashes)>;

  // Pages are 55% full on average, at any size above a million entries.
  static constexpr size_t kBytesPerEntry = 10;

  EntryTable(size_t max_entries, Rehash rehash);

  // Returns the first id that may have this hash and for which matches(id) holds, or kNoEntry.
  // `matches` runs under the caller's locks, which the analysis cannot follow through a template.
  template <typename Matches>
  EntryId find(uint64_t hash, Matches matches) const NO_THREAD_SAFETY_ANALYSIS {
    const Page& page = page_of(hash);
    const Tag tag = tag_of(hash);
    size_t at = home(hash);
    for (size_t left = kBuckets; left > 0; --left, at = after(at)) {
      const Bucket& bucket = page[at];
      for (uint64_t slots = bucket.slots_with(tag.byte); slots != 0; slots &= slots - 1) {
        const EntryId id = bucket.ids[first_of(slots)] ^ tag.above_id;
        if (id <= kIdMask && matches(id)) return id;
      }
      if (bucket.passed == 0) break;
    }
    return kNoEntry;
  }

  // Starts to load the hash's home bucket, and returns it for first_match().
  const Bucket* prefetch(uint64_t hash) const {
    const Bucket* bucket = &page_of(hash)[home(hash)];
    __builtin_prefetch(bucket);
    return bucket;
  }
  // As find() with every id matching.
  EntryId first_match(const Bucket* home_bucket, uint64_t hash) const {
    const Tag tag = tag_of(hash);
    if (const uint64_t slots = home_bucket->slots_with(tag.byte); slots != 0) [[likely]] {
      const EntryId id = home_bucket->ids[first_of(slots)] ^ tag.above_id;
      if (id <= kIdMask) [[likely]]
        return id;
    }
    return find(hash, [](EntryId) { return true; });
  }

  void insert(uint64_t hash, EntryId id);
  // Requires that it is there.
  void erase(uint64_t hash, EntryId id);
  size_t bytes() const { return pages_.size() * sizeof(Page); }

 private:
  static constexpr size_t kBuckets = 256;
  static constexpr size_t kFull = kSlots * kBuckets * 4 / 5;

  struct Tag {
    uint8_t byte;  // never 0, which marks an empty slot
    uint32_t above_id;
  };

  static_assert(std::endian::native == std::endian::little);

  using Page = std::array<Bucket, kBuckets>;
  // These lie apart from the pages, where each would cost an insert a second cache miss.
  struct PageState {
    uint16_t used = 0;
    uint16_t depth = 0;  // how many low bits the routes of all its hashes share
  };

  static size_t first_of(uint64_t slots) {
    const auto bit = static_cast<size_t>(std::countr_zero(slots));
#if defined(__SSE2__)
    return bit;
#else
    // Bit 7 of byte i stands for slot i, and bit 3 for slot 8 + i.
    return bit / 8 + (~bit & 4) * 2;
#endif
  }
  static Tag tag_of(uint64_t hash) {
    return {std::max<uint8_t>(static_cast<uint8_t>(hash >> 32), 1),
            static_cast<uint32_t>(hash >> 40) << kIdBits};
  }
  static size_t home(uint64_t hash) { return (hash >> 48) % kBuckets; }
  static size_t after(size_t at) { return (at + 1) % kBuckets; }
  // The low bits of a route choose the page. Its low byte is uneven on purpose, with some values
  // twice as likely as others. Pages that filled at one rate would all split at about the same
  // time, and the table's size for each entry would swing by a factor of two.
  static uint32_t route_of(uint64_t hash) {
    const uint64_t x = hash & UINT16_MAX;
    return static_cast<uint32_t>(x * (x + (2 << 16)) * 21845 >> 40 | (hash >> 8 & 0xffff00));
  }
  uint32_t number_of_page(uint64_t hash) const { return numbers_[route_of(hash) & mask_]; }
  const Page& page_of(uint64_t hash) const { return *directory_[route_of(hash) & mask_]; }
  uint32_t add_page(uint16_t depth);
  void place(uint32_t page, uint64_t hash, EntryId id);
  void split(uint64_t hash);

  Rehash rehash_;
  // The page of each route, and its number. Only the first mask_ + 1 of each are in use.
  std::vector<const Page*> directory_;
  std::vector<uint32_t> numbers_;
  uint32_t mask_ = 0;
  StableArray<Page> pages_;
  StableArray<PageState> states_;
  // A split reuses these two, so that it allocates only its page.
  std::vector<EntryId> moving_;
  std::vector<uint64_t> moving_hashes_;
};

}  // namespace ctxmem
