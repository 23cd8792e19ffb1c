#include "client/mapped_arena.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/copy.h"
#include "tests/support.h"

namespace ctxmem {
namespace {

class MappedArenaTest : public testing::Test {
 protected:
  // A header comes first, so the arena starts neither at 0 nor at a huge page.
  static constexpr wire::Arena kPlace{2 * kMiB + 64 * kKiB, 64 * kKiB};

  MappedArenaTest() {
    EXPECT_EQ(pwrite(file_.get(), arena_.data(), arena_.size(), kPlace.offset), std::ssize(arena_));
  }

  const Fd file_{memfd_create("test", 0)};
  const std::vector<std::byte> arena_ = payload_of(1, kPlace.size);
};

TEST_F(MappedArenaTest, ExtentsAndTargetsNeedNotEndTogether) {
  const std::vector<wire::Extent> extents{{kPlace.size - 100, 100}, {0, 7}, {5000, 893}};
  std::vector<std::byte> expected;
  for (const auto [offset, length] : extents) {
    std::copy_n(&arena_[offset], length, std::back_inserter(expected));
  }
  std::vector<std::byte> received(expected.size());
  const Bytes all(received);
  const MappedArena mapped(file_, kPlace);
  Copier::scatter(
      mapped.ranges(extents, all.size()),
      std::array{all.first(30), all.subspan(30, 0), all.subspan(30, 400), all.subspan(430)});
  EXPECT_EQ(received, expected);
}

TEST_F(MappedArenaTest, OneWrongExtentStopsTheWholeCopy) {
  const MappedArena mapped(file_, kPlace);
  for (const wire::Extent wrong : {wire::Extent{kPlace.size - 9, 10},
                                   {UINT64_MAX - 4, 10},
                                   {0, UINT64_MAX},
                                   {0, 9},
                                   {0, 11}}) {
    const std::array<wire::Extent, 2> extents{{{0, 10}, wrong}};
    EXPECT_THROW(mapped.ranges(extents, 20), Broken);
  }
}

TEST_F(MappedArenaTest, AnArenaMustLieInsideItsFile) {
  for (const wire::Arena wrong :
       {wire::Arena{kPlace.offset, kPlace.size + 1}, {UINT64_MAX, 2}, {1, UINT64_MAX}, {0, 0}}) {
    EXPECT_THROW(MappedArena(file_, wrong), std::runtime_error);
  }
}

TEST_F(MappedArenaTest, ConnectionsShareOneMappingAndTheLastEndsIt) {
  ArenaSlot slot;
  auto first = slot.map(file_, kPlace);
  EXPECT_EQ(slot.map(file_, kPlace), first);
  first.reset();
  EXPECT_EQ(slot.find(), nullptr);
}

}  // namespace
}  // namespace ctxmem
