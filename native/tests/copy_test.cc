#include "base/copy.h"

#include <gtest/gtest.h>

#include <cstring>

#include "tests/support.h"

namespace ctxmem {
namespace {

TEST(Copier, CopiesExactlyItsRangeAtEveryAlignment) {
  constexpr size_t kRoom = 1024;
  const std::vector<std::byte> source = payload_of(1, kRoom);
  alignas(64) std::array<std::byte, kRoom> target{};
  for (const bool streaming : {false, true}) {
    for (const size_t size : {0, 1, 63, 255, 256, 257, 319, 320, 777}) {
      for (size_t to = 64; to < 128; ++to) {
        for (size_t from = 0; from < 64; ++from) {
          std::memset(target.data(), 0xee, kRoom);
          auto expected = target;
          std::memcpy(&expected[to], &source[from], size);
          Copier().copy(&target[to], &source[from], size, streaming);
          ASSERT_EQ(std::memcmp(&target, &expected, kRoom), 0)
              << size << " bytes from " << from << " to " << to;
        }
      }
    }
  }
}

TEST(Copier, GathersPiecesOfAnyLengthEndToEnd) {
  std::vector<std::byte> source = payload_of(1, 1024);
  std::vector<Bytes> pieces;
  std::vector<std::byte> expected;
  for (const size_t size : {0, 1, 63, 64, 65, 300, 0, 128}) {
    pieces.push_back(Bytes(source).subspan(size + 3, size));
    expected.insert(expected.end(), pieces.back().begin(), pieces.back().end());
  }
  std::vector<std::byte> target(expected.size());
  Copier::gather(target.data(), pieces);
  EXPECT_EQ(target, expected);
}

}  // namespace
}  // namespace ctxmem
