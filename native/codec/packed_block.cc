#include "codec/packed_block.h"

#include "base/copy.h"
#include "base/ranges.h"
#include "codec/codec.h"
#include "codec/saving.h"

namespace ctxmem::packed {
namespace {

constexpr uint32_t kMagic = 0x31505843;  // "CXP1"
constexpr size_t kOffsetBytes = sizeof(uint32_t);
// The encoder is slow on bytes that do not shrink, so a large block is sampled first.
constexpr size_t kSamples = 4;
constexpr size_t kUnitsPerSample = 4;

struct Header {
  uint32_t magic = kMagic;
  uint32_t bits = 0;  // the codec's Format, or 0 if the contents follow as they are
  uint32_t size = 0;
  uint32_t unused = 0;

  bool valid() const {
    return magic == kMagic && unused == 0 && size > 0 &&
           (bits == 0 || bits == bits_of(codec::Format::kBf16) ||
            bits == bits_of(codec::Format::kFp16));
  }
  Range clip(Range range) const {
    const size_t offset = std::min<size_t>(range.offset, size);
    return {offset, std::min<size_t>(range.length, size - offset)};
  }
};
static_assert(sizeof(Header) == kHeaderBytes);

using UnitBuffer = std::array<std::byte, kMaxStoredUnitBytes>;

size_t units_in(size_t bytes) { return round_up(bytes, kUnitBytes) / kUnitBytes; }
size_t units_of(Range range) {
  return units_in(range.offset + range.length) - range.offset / kUnitBytes;
}

// Returns the cursor's next bytes, which are copied to `spare` only if they lie in several pieces.
ConstBytes contiguous(RangeCursor& cursor, size_t size, std::byte* spare) {
  if (cursor.front().size() >= size) return cursor.take_front(size);
  cursor.read({spare, size});
  return {spare, size};
}

bool looks_compressible(codec::Format format, std::span<const Bytes> pieces, size_t units) {
  if (units < kSamples * kUnitsPerSample) return true;
  UnitBuffer spare;
  std::array<std::byte, codec::worthwhile_size(kUnitBytes)> room;
  return codec::any_sample_shrinks(units, kSamples, [&](size_t unit) {
    RangeCursor source(pieces);
    source.skip(unit * kUnitBytes);
    return codec::encode(format, contiguous(source, kUnitBytes, spare.data()), room).has_value();
  });
}

// Writes the table and the units. Returns their size, or nothing if they do not fit.
std::optional<size_t> encode_units(codec::Format format, RangeCursor source, Bytes out) {
  const size_t table_bytes = (units_in(source.left()) + 1) * kOffsetBytes;
  if (table_bytes >= out.size()) return std::nullopt;
  const Bytes body = out.subspan(table_bytes);
  UnitBuffer spare;
  uint32_t offset = 0;
  for (std::byte* entry = out.data();; entry += kOffsetBytes) {
    std::memcpy(entry, &offset, sizeof offset);
    if (source.left() == 0) return table_bytes + offset;
    const ConstBytes unit = contiguous(source, std::min(kUnitBytes, source.left()), spare.data());
    codec::prefetch(source.front(), 0, kUnitBytes);
    const auto size = codec::encode(format, unit, body.subspan(offset));
    if (!size) return std::nullopt;
    offset += static_cast<uint32_t>(*size);
  }
}

template <typename T>
T read_value(RangeCursor& cursor) {
  T value{};
  cursor.read(std::as_writable_bytes(std::span(&value, 1)));
  return value;
}

}  // namespace

size_t pack(codec::Format format, std::span<const Bytes> pieces, Bytes out) {
  const RangeCursor source(pieces);
  const size_t size = source.left();
  const Bytes room = out.subspan(kHeaderBytes, codec::worthwhile_size(size));
  const auto encoded = looks_compressible(format, pieces, units_in(size))
                           ? encode_units(format, source, room)
                           : std::nullopt;
  const Header header{kMagic, encoded ? bits_of(format) : 0, static_cast<uint32_t>(size)};
  std::memcpy(out.data(), &header, sizeof header);
  if (!encoded) Copier::gather(out.data() + kHeaderBytes, pieces);
  return kHeaderBytes + encoded.value_or(size);
}

std::vector<Bytes> excerpt_of(std::span<const Bytes> block, Range range) {
  const size_t stored = RangeCursor(block).left();
  std::vector<Bytes> kept;
  const auto at = [&](size_t offset) {
    RangeCursor cursor(block);
    cursor.skip(offset);
    return cursor;
  };
  const auto keep = [&](size_t offset, size_t size) {
    if (offset > stored || size > stored - offset) return false;
    std::ranges::copy(at(offset).take(size), std::back_inserter(kept));
    return true;
  };
  if (!keep(0, kHeaderBytes)) return kept;
  RangeCursor cursor = at(0);
  const auto header = read_value<Header>(cursor);
  range = header.clip(range);
  if (!header.valid() || range.length == 0) return kept;
  if (header.bits == 0) {
    keep(kHeaderBytes + range.offset, range.length);
    return kept;
  }
  const size_t entries_at = kHeaderBytes + range.offset / kUnitBytes * kOffsetBytes;
  const size_t units = units_of(range);
  if (!keep(entries_at, (units + 1) * kOffsetBytes)) return kept;
  const auto first = read_value<uint32_t>(cursor = at(entries_at));
  const auto end = read_value<uint32_t>(cursor = at(entries_at + units * kOffsetBytes));
  const size_t body_at = kHeaderBytes + (units_in(header.size) + 1) * kOffsetBytes;
  if (first <= end && end - first <= units * kMaxStoredUnitBytes)
    keep(body_at + first, end - first);
  return kept;
}

size_t max_excerpt_bytes(Range range) {
  return kHeaderBytes + kOffsetBytes + units_of(range) * (kOffsetBytes + kMaxStoredUnitBytes);
}

std::optional<Excerpt> Excerpt::open(std::span<const Bytes> pieces, Range range) {
  RangeCursor cursor(pieces);
  if (cursor.left() < kHeaderBytes) return std::nullopt;
  const auto header = read_value<Header>(cursor);
  if (!header.valid()) return std::nullopt;
  Excerpt excerpt;
  excerpt.block_bytes_ = header.size;
  excerpt.range_ = header.clip(range);
  size_t body_bytes = excerpt.size();
  if (header.bits != 0 && excerpt.size() > 0) {
    excerpt.format_ = codec::Format{header.bits};
    std::vector<uint32_t>& offsets = excerpt.offsets_;
    const size_t entries = units_of(excerpt.range_) + 1;
    if (cursor.left() < entries * kOffsetBytes) return std::nullopt;
    offsets.resize(entries);
    cursor.read(std::as_writable_bytes(std::span(offsets)));
    const auto out_of_order = [](uint32_t start, uint32_t end) {
      return start % 2 != 0 || end <= start || end - start > kMaxStoredUnitBytes;
    };
    if (std::ranges::adjacent_find(offsets, out_of_order) != offsets.end()) return std::nullopt;
    body_bytes = offsets.back() - offsets.front();
  }
  if (cursor.left() != body_bytes) return std::nullopt;
  excerpt.body_ = cursor.take(body_bytes);
  return excerpt;
}

Excerpt::Unit Excerpt::unit(size_t number) const {
  const size_t start = round_down(range_.offset, kUnitBytes) + number * kUnitBytes;
  const size_t bytes = std::min(kUnitBytes, block_bytes_ - start);
  return {offsets_[number] - offsets_.front(), offsets_[number + 1] - offsets_[number], bytes,
          range_.offset - std::min(start, range_.offset),
          std::min(bytes, range_.offset + range_.length - start)};
}

bool Excerpt::decode(std::span<const Bytes> targets, bool streaming) const {
  RangeCursor from(body_);
  RangeCursor to(targets);
  Copier copier;
  const auto deliver = [&](ConstBytes bytes) {
    while (!bytes.empty()) {
      const Bytes target = to.take_front(std::min(bytes.size(), to.front().size()));
      copier.copy(target.data(), bytes.data(), target.size(), streaming, bytes.data());
      bytes = bytes.subspan(target.size());
    }
  };
  if (!format_) {
    for (const Bytes piece : body_) deliver(piece);
    return true;
  }
  UnitBuffer gathered;
  alignas(64) UnitBuffer decoded;
  for (size_t number = 0; number < units(); ++number) {
    const Unit next = unit(number);
    const ConstBytes source = contiguous(from, next.stored_bytes, gathered.data());
    codec::prefetch(from.front(), 0, next.stored_bytes);
    // Streaming stores must fill whole cache lines in order, and patches come last. So a large get
    // finishes each unit in the first-level cache.
    const bool in_place =
        !streaming && next.end - next.first == next.bytes && to.front().size() >= next.bytes;
    const Bytes out = in_place ? to.take_front(next.bytes) : Bytes(decoded).first(next.bytes);
    if (!codec::decode(*format_, source, out)) return false;
    if (!in_place) deliver(out.subspan(next.first, next.end - next.first));
  }
  return true;
}

}  // namespace ctxmem::packed
