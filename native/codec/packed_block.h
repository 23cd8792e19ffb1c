// The blocks of a packed namespace, which clients encode and decode. This comment specifies their
// format, which is public.
//
// A block's contents are cut into units of 4,096 bytes, of which the last may be shorter. Integers
// are little-endian. The first 16 bytes are the header.
//
//   Bytes          Field
//   4              CXP1
//   4              The codec's K, 11 or 14. It is 0 if the contents would not shrink by 3%. They
//                  then follow the header unchanged, with no table.
//   4              The size of the contents
//   4              0
//   4 (units + 1)  The table: where each unit starts, counted from the table's end, and where the
//                  last unit ends. A unit starts at an even offset.
//   the rest       Each unit as a stream of codec.h
//
// The excerpt for a span is the header, the table's entries from the start of the span's first unit
// to the end of its last, and those units. Without a table, it is the header and the span's bytes.
// If the span touches n units, an excerpt has at most 20 + 4102 n bytes. In a GET over shared
// memory or RDMA, that is how far apart the excerpts lie in the client's memory.
//
// Whatever reads a packed block treats it as untrusted, and as liable to change meanwhile. A block
// that does not fit this format is UNREADABLE.
#pragma once

#include <optional>
#include <vector>

#include "codec/chunk.h"

namespace ctxmem::packed {

// A packed block is never more than this longer than its contents.
constexpr size_t kHeaderBytes = 16;
// Each unit of a block is encoded by itself, so that a span can be decoded without the rest.
constexpr size_t kUnitBytes = codec::kChunkBytes;
constexpr size_t kMaxStoredUnitBytes = kUnitBytes + sizeof codec::kVerbatim;

// A range of a block's contents. It may reach past the end of a short block.
struct Range {
  size_t offset;
  size_t length;
};

// Packs the pieces, end to end, and returns the packed size. `out` has room for them and a header.
size_t pack(codec::Format format, std::span<const Bytes> pieces, Bytes out);

// The parts of a packed block that are needed to decode `range`. The excerpt of all of a block's
// contents is the block itself. That of a malformed block is malformed too.
std::vector<Bytes> excerpt_of(std::span<const Bytes> block, Range range);
size_t max_excerpt_bytes(Range range);

// An excerpt whose header and table have been copied and checked.
class Excerpt {
 public:
  struct Unit {
    size_t stored_at;  // in the body
    size_t stored_bytes;
    size_t bytes;  // decoded
    // The decoded bytes that lie in the range.
    size_t first;
    size_t end;
  };

  // Returns nothing if the pieces are not an excerpt for that range.
  static std::optional<Excerpt> open(std::span<const Bytes> pieces, Range range);

  // How much of the range the block has.
  size_t size() const { return range_.length; }
  // Nothing if the block is stored as it is. Then the body is the range itself.
  std::optional<codec::Format> format() const { return format_; }
  const std::vector<Bytes>& body() const { return body_; }
  size_t units() const { return offsets_.empty() ? 0 : offsets_.size() - 1; }
  Unit unit(size_t number) const;

  // Fills the targets, which have size() bytes. Returns false if a unit is malformed.
  [[nodiscard]] bool decode(std::span<const Bytes> targets, bool streaming) const;

 private:
  Range range_{};
  size_t block_bytes_ = 0;
  std::optional<codec::Format> format_;
  std::vector<uint32_t> offsets_;
  std::vector<Bytes> body_;
};

}  // namespace ctxmem::packed
