// The records of the DRAM file. This is a stored format, which docs/storage.md specifies.
#pragma once

#include <cstring>

#include "dram/arena.h"
#include "dram/record_table.h"
#include "types/block.h"

namespace ctxmem::records {

constexpr uint32_t kBlockKind = 2;        // BlockHead, then one Piece or more
constexpr uint32_t kSpaceKind = 3;        // the encoded namespace, with its tenant
constexpr uint32_t kLabelKind = 4;        // LabelHead, then the session, then the salt
constexpr uint32_t kPurgeSerialKind = 5;  // a uint64_t

// A block's stamp is its time of use, above these two flags. The stamp of a namespace or a label
// counts the blocks that name it, and is worked out anew at each start.
constexpr uint64_t kHasColdCopy = 1;
constexpr uint64_t kPurged = 2;
constexpr int kFlagBits = 2;

struct BlockHead {
  Key key;
  Key parent;
  RecordTable::Id space;
  RecordTable::Id label;
  uint32_t size;
  uint32_t checksum;
};

// A range of the arena, in granules: the offset, above 24 bits that hold the size less one.
struct Piece {
  static constexpr int kSizeBits = 24;
  static_assert(kMaxBlockBytes / Arena::kGranule <= 1 << kSizeBits);

  static Piece of(Arena::Range range) {
    return {range.offset / Arena::kGranule << kSizeBits | (range.size / Arena::kGranule - 1)};
  }
  Arena::Range range() const {
    return {(bits % (1 << kSizeBits) + 1) * Arena::kGranule, (bits >> kSizeBits) * Arena::kGranule};
  }

  uint64_t bits;
};
static_assert(sizeof(BlockHead) + sizeof(Piece) == RecordTable::kBodyBytes,
              "a block in one piece takes one slot");

struct LabelHead {
  uint64_t ttl_ms;
  uint64_t session_bytes;
};

// Requires sizeof(T) bytes.
template <typename T>
T read_as(ConstBytes bytes) {
  T value;
  std::memcpy(&value, bytes.first(sizeof value).data(), sizeof value);
  return value;
}

}  // namespace ctxmem::records
