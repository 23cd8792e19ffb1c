// A segment that is written to memory and read from there, for tests and fuzzers of native/flash.
#pragma once

#include <algorithm>
#include <system_error>

#include "flash/reader.h"
#include "flash/writer.h"
#include "wire/messages.h"

namespace ctxmem::flash {

// Its one file has every name.
class MemorySource final : public Source {
 public:
  MemorySource() : Source(1) { readable = true; }

  std::unique_ptr<File> open(const std::string&) override {
    ++opens;
    return std::make_unique<MemoryFile>(*this);
  }
  bool is_local() const override { return true; }

  std::vector<std::byte> bytes;
  size_t longest_read = SIZE_MAX;
  uint64_t bad_offset = UINT64_MAX;  // a read that covers it fails
  size_t opens = 0;

 private:
  struct MemoryFile final : File {
    explicit MemoryFile(MemorySource& source) : source(source) {}

    size_t read(Bytes into, uint64_t offset) override {
      if (offset >= source.bytes.size()) return 0;
      const size_t count =
          std::min({into.size(), source.longest_read, size_t{source.bytes.size() - offset}});
      if (source.bad_offset >= offset && source.bad_offset < offset + count) {
        throw std::system_error(EIO, std::generic_category());
      }
      std::ranges::copy(std::span(source.bytes).subspan(offset, count), into.begin());
      return count;
    }

    MemorySource& source;
  };
};

// Memory for blocks to be loaded into. Each piece is an allocation of its own, so that a sanitizer
// sees a write past its end.
class Destination {
 public:
  // Each block lies in two pieces if `split` lies inside it.
  Destination(std::span<const Row> rows, size_t split) {
    for (const Row& row : rows) {
      const bool in_two = split > 0 && split < row.size;
      if (in_two) pieces_.emplace_back(memory_.emplace_back(split));
      pieces_.emplace_back(memory_.emplace_back(row.size - (in_two ? split : 0)));
      first_piece_.push_back(pieces_.size());
    }
  }

  Reader::Result load(Reader& reader, std::span<const Origin> origins, std::span<const Row> rows,
                      std::span<const SegmentId> segments) {
    return reader.load({origins, rows, segments, pieces_, first_piece_});
  }

  std::vector<std::byte> block(size_t number) const {
    std::vector<std::byte> whole;
    for (size_t i = first_piece_[number]; i < first_piece_[number + 1]; ++i) {
      whole.insert(whole.end(), pieces_[i].begin(), pieces_[i].end());
    }
    return whole;
  }

 private:
  std::vector<std::vector<std::byte>> memory_;
  std::vector<Bytes> pieces_;
  std::vector<size_t> first_piece_{0};
};

struct MemorySegment {
  static constexpr uint64_t kSerial = 7;

  explicit MemorySegment(const SegmentKey& key) : key(key) {
    writer.begin(1, key, 64 * kMiB, [this](ConstBytes extent, uint64_t offset) {
      source->bytes.resize(offset);
      source->bytes.insert(source->bytes.end(), extent.begin(), extent.end());
    });
  }

  // Every codec shrinks these bytes. They follow from the number.
  static std::vector<std::byte> block_of(size_t number, size_t size) {
    std::vector<std::byte> block(size);
    for (size_t i = 0; i < size; ++i) block[i] = static_cast<std::byte>(((number + i) % 31) | 0x3c);
    for (size_t i = 0; i < std::min<size_t>(size, 4); ++i) {
      block[i] = static_cast<std::byte>(number >> (8 * i));
    }
    return block;
  }

  // Appends an extent with one block. `tamper` may change the payload before it is sealed.
  void add(Codec codec, uint32_t size, uint32_t origin,
           const std::function<void(std::vector<std::byte>&)>& tamper = {}) {
    const std::vector<std::byte> block = block_of(rows.size(), size);
    std::vector<std::byte> payload(size);
    const auto packed = compress(codec, block, payload);
    packed ? payload.resize(*packed) : void(payload = block);
    if (tamper) tamper(payload);
    Row row{.key = std::bit_cast<Key>(std::array<uint64_t, 2>{rows.size()}),
            .size = size,
            .origin = origin,
            .codec = static_cast<uint8_t>(packed ? codec : Codec::kRaw)};
    writer.append({origins, {&row, 1}}, std::array{ConstBytes(payload)});
    rows.push_back(row);
  }

  const std::string space = wire::Namespace{1024, 1, "model", "u8", "", "", ""}.encode();
  const std::vector<Origin> origins{{space, {}}, {space + "tenant", {"session", "", 0}}};
  const SegmentKey key;
  const std::shared_ptr<MemorySource> source = std::make_shared<MemorySource>();
  Writer writer{[](const std::string&) { return Codec::kRaw; }};
  std::vector<Row> rows;
};

}  // namespace ctxmem::flash
