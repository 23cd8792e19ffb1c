#pragma once

#include <bit>

#include "index/entry.h"

namespace ctxmem {

// What some cold blocks that were written together have in common, so that their entries need not
// hold it. Each member is the child of the one before it, or has no parent. So the members are
// found from the last one, with no link that the entries would not need in any case.
struct ColdRun {
  // Taking a member out of the middle walks the run, so runs are short.
  static constexpr uint8_t kMostMembers = 32;
  // A member's place is its offset from `base`, above its length.
  static constexpr int kPlaceBits = 48;

  // A run with no members yet, which admits this block.
  static ColdRun starting_with(LabelId label, uint32_t size, const ColdCopy& copy) {
    // A record that does not compress is a little longer than its block.
    const uint32_t longest = std::max(copy.location.length, size + 64);
    return {.label = label,
            .size = size,
            .segment = copy.location.segment,
            .base = copy.location.offset,
            .codec = copy.codec,
            .tier = copy.tier,
            .length_bits = static_cast<uint8_t>(std::bit_width(longest))};
  }

  bool admits(LabelId its_label, uint32_t its_size, const ColdCopy& copy) const {
    const auto [its_segment, offset, length] = copy.location;
    return members < kMostMembers && label == its_label && size == its_size &&
           segment == its_segment && codec == copy.codec && tier == copy.tier && offset >= base &&
           uint64_t{length} >> length_bits == 0 && place_of(copy.location) >> kPlaceBits == 0;
  }
  uint64_t place_of(const Location& location) const {
    return uint64_t{location.offset - base} << length_bits | location.length;
  }
  Location location_of(uint64_t place) const {
    return {segment, base + static_cast<uint32_t>(place >> length_bits),
            static_cast<uint32_t>(place & ((uint64_t{1} << length_bits) - 1))};
  }

  LabelId label = 0;
  uint32_t size = 0;
  SegmentId segment = 0;
  uint32_t base = 0;
  EntryId last = kNoEntry;
  LabelLinks links{};
  uint8_t members = 0;
  uint8_t codec = 0;
  Tier tier = Tier::kFlash;
  uint8_t length_bits = 0;
};
static_assert(sizeof(ColdRun) == 32);

}  // namespace ctxmem
