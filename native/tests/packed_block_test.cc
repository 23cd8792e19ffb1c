#include "codec/packed_block.h"

#include <gtest/gtest.h>

#include "base/ranges.h"
#include "tests/support.h"

namespace ctxmem::packed {
namespace {

using Buffer = std::vector<std::byte>;

// Values whose exponents cluster, as KV's do, with a stretch of noise now and then.
Buffer like_kv(Random& random, size_t size) {
  Buffer bytes = payload_of(random.below(1000), size);
  const bool all_noise = random.one_in(6);
  for (size_t start = 0; !all_noise && start < size; start += kUnitBytes) {
    if (random.one_in(10)) continue;
    for (size_t at = start + 1; at < std::min(size, start + kUnitBytes); at += 2) {
      if (!random.one_in(50)) bytes[at] = (bytes[at] & std::byte{0x81}) | std::byte{0x3c};
    }
  }
  return bytes;
}

std::vector<Bytes> in_pieces(Random& random, Bytes bytes) {
  std::vector<Bytes> pieces;
  const size_t longest = random.one_in(2) ? 3000 : 100'000;
  while (!bytes.empty()) {
    pieces.push_back(bytes.first(std::min<size_t>(bytes.size(), random.between(1, longest))));
    bytes = bytes.subspan(pieces.back().size());
  }
  return pieces;
}

Buffer packed_form(Random& random, Buffer& contents) {
  Buffer stored(kHeaderBytes + contents.size());
  const auto format = random.one_in(4) ? codec::Format::kFp16 : codec::Format::kBf16;
  stored.resize(pack(format, in_pieces(random, contents), stored));
  return stored;
}

std::optional<Buffer> read_range(Random& random, Buffer& stored, Range range) {
  const std::vector<Bytes> pieces = excerpt_of(in_pieces(random, stored), range);
  EXPECT_LE(RangeCursor(pieces).left(), max_excerpt_bytes(range));
  const auto excerpt = Excerpt::open(pieces, range);
  if (!excerpt) return std::nullopt;
  EXPECT_LE(excerpt->size(), range.length);
  Buffer out(excerpt->size());
  if (!excerpt->decode(in_pieces(random, out), random.one_in(2))) return std::nullopt;
  return out;
}

TEST(PackedBlocks, AnyRangeOfAnyBlockComesBack) {
  Random random(1);
  int shrunk = 0;
  for (int round = 0; round < 300; ++round) {
    Buffer contents = like_kv(random, random.between(1, random.one_in(3) ? 90'000 : 9000));
    Buffer stored = packed_form(random, contents);
    shrunk += stored.size() < contents.size() ? 1 : 0;
    EXPECT_EQ(read_range(random, stored, {0, contents.size()}), contents);
    const Range range{random.below(contents.size() + 100), random.between(1, 20'000)};
    const auto first = static_cast<ptrdiff_t>(std::min(range.offset, contents.size()));
    const auto end = static_cast<ptrdiff_t>(std::min(range.offset + range.length, contents.size()));
    EXPECT_EQ(read_range(random, stored, range),
              Buffer(contents.begin() + first, contents.begin() + end));
  }
  EXPECT_GT(shrunk, 150);
}

TEST(PackedBlocks, ABlockThatDoesNotShrinkFollowsItsHeaderAsItIs) {
  Random random(2);
  Buffer noise(100'000);
  for (std::byte& byte : noise) byte = static_cast<std::byte>(random.below(256));
  const Buffer stored = packed_form(random, noise);
  EXPECT_EQ(Buffer(stored.begin() + kHeaderBytes, stored.end()), noise);
}

TEST(PackedBlocks, DamageStaysInsideTheBuffers) {
  Random random(3);
  int refused = 0;
  for (int round = 0; round < 1000; ++round) {
    Buffer contents = like_kv(random, random.between(1, 13'000));
    Buffer stored = packed_form(random, contents);
    if (random.one_in(4))
      stored = {stored.begin(),
                stored.begin() + static_cast<ptrdiff_t>(random.between(1, stored.size()))};
    stored[random.below(std::min<size_t>(stored.size(), 50))] ^= std::byte(random.between(1, 255));
    refused += read_range(random, stored, {random.below(5000), random.between(1, 13'000)}) ? 0 : 1;
  }
  EXPECT_GT(refused, 200);
}

}  // namespace
}  // namespace ctxmem::packed
