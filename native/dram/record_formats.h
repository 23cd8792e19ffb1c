// The records of the DRAM file. This comment specifies that part of stored format 1, and
// arena_file.h has the rest.
//
// The record area is an array of 80-byte slots, of which slot 0 is unused. A record's body
// continues over a list of slots.
//
//   Offset  Bytes  Field of a slot
//   0       4      Kind: 0 is free, 1 continues a record, and the others start one. It is written
//                  last and erased first.
//   4       4      The body's checksum, seeded with the slot's number and XORed with the kind
//   8       4      The body's length
//   12      4      The next slot, or 0
//   16      8      A stamp s of 48 bits, below the top 16 bits of
//                  (s + 1) * 0x9e3779b97f4a7c15 mod 2^64
//   24      56     Body
//
// Kind 2 is a block. Its body is its key, and its parent's key or its own if it has no parent. Four
// u32 follow: the slots of its namespace and of its label, its size, and its payload's checksum.
// Then comes a u64 for each piece. A piece is a range of the arena in units of 64 bytes, stored as
// its offset * 2^24 plus its size less one. The block's stamp is 4 times its last use in
// milliseconds since 1970, plus 2 if it is purged and not yet zeroed, plus 1 if it has a cold copy.
//
// Kind 3 is a namespace, as in a manifest.
// Kind 4 is a label: a u64 ttl_ms, the u64 length of the session's name, that name, and the salt's
// digest.
// Kind 5 is the u64 serial of the latest tombstone that the file obeys.
// The stamps of these three kinds are ignored when the file is loaded.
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
