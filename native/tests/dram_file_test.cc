#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <map>

#include "base/checksum.h"
#include "dram/block_records.h"
#include "dram/snapshot.h"
#include "tests/support.h"

namespace ctxmem {
namespace {

constexpr size_t kFileArena = 256 * kKiB;
constexpr off_t kFirstSlot = 2 * kHugePageBytes + RecordTable::kSlotBytes;

Fd new_dram_file() { return Fd(memfd_create("test", MFD_CLOEXEC)); }

void flip_bit(const Fd& file, off_t offset, int bit = 0) {
  char byte = 0;
  ASSERT_EQ(pread(file.get(), &byte, 1, offset), 1);
  byte = static_cast<char>(byte ^ (1 << bit));
  ASSERT_EQ(pwrite(file.get(), &byte, 1, offset), 1);
}

std::string contents_of(const Fd& file) {
  std::string bytes(lseek(file.get(), 0, SEEK_END), '\0');
  EXPECT_EQ(pread(file.get(), bytes.data(), bytes.size(), 0), std::ssize(bytes));
  return bytes;
}

std::string refusal_of(const Fd& file, size_t arena_bytes = kFileArena) {
  const std::string before = contents_of(file);
  try {
    const ArenaFile opened(arena_bytes, file.get());
  } catch (const std::runtime_error& error) {
    EXPECT_TRUE(contents_of(file) == before);
    return error.what();
  }
  return "";
}

// One process's use of a DRAM file. A block's size, label and payload follow from its number.
class RecordedArena {
 public:
  explicit RecordedArena(const Fd& file, size_t capacity = kFileArena)
      : arena(capacity, file.get()), records(arena), found(records.load()) {
    for (const BlockRecords::Survivor& block : found.blocks) {
      const auto number = std::bit_cast<std::array<uint32_t, 4>>(block.key)[0];
      records.adopt(block, ids_of(number));
      blocks[number] = block.run;
      EXPECT_EQ(block.size, size_of(number));
      EXPECT_EQ(block.parent, key_of(number / 2));
      EXPECT_EQ(block.state.used_ms, number);
      EXPECT_EQ(found.spaces[block.space], "the namespace");
      EXPECT_EQ(found.labels[block.label], label_of(number));
    }
  }

  static uint32_t size_of(uint32_t number) { return 1 + number * 977 % 3000; }
  static BlockRecords::Ids ids_of(uint32_t number) { return {number, 0, number % 5}; }
  static Label label_of(uint32_t number) {
    return {"session " + std::string(number % 5 * 40, 'x') + ".", "salt", number % 5};
  }

  std::vector<Bytes> pieces_of(uint32_t number) {
    std::vector<Bytes> pieces;
    arena.locate(blocks.at(number), size_of(number), pieces);
    return pieces;
  }

  bool put(uint32_t number) {
    const uint32_t size = size_of(number);
    if (Arena::footprint(size) > arena.free_bytes()) return false;
    const std::optional<Arena::Run> whole = arena.allocate_whole(size);
    blocks[number] = whole ? *whole : arena.allocate_pieces(size);
    const std::vector<std::byte> payload = payload_of(number, size);
    const std::byte* from = payload.data();
    for (const Bytes piece : pieces_of(number)) {
      std::memcpy(piece.data(), std::exchange(from, from + piece.size()), piece.size());
    }
    return records.add(ids_of(number),
                       {key_of(number), key_of(number / 2), blocks[number], size, {number, false}},
                       checksum_of(pieces_of(number)), "the namespace", label_of(number));
  }

  void evict(uint32_t number) {
    records.erase(ids_of(number));
    arena.free(blocks.extract(number).mapped(), size_of(number));
  }

  // Evicts at random, so that the arena fragments and blocks come to lie in several pieces.
  void put_evicting(uint32_t number, Random& random) {
    while (!put(number)) evict(std::next(blocks.begin(), random.below(blocks.size()))->first);
  }

  void expect_whole_blocks() {
    size_t footprint = 0;
    for (const auto& [number, run] : blocks) {
      const uint32_t expected = Checksum().add(payload_of(number, size_of(number))).value();
      EXPECT_EQ(checksum_of(pieces_of(number)), expected) << number;
      EXPECT_EQ(records.checksum(number), expected) << number;
      footprint += Arena::footprint(size_of(number));
    }
    EXPECT_EQ(arena.free_bytes(), arena.capacity() - footprint);
  }

  Arena arena;
  BlockRecords records;
  BlockRecords::Survivors found;
  std::map<uint32_t, Arena::Run> blocks;
};

TEST(Checksum, IsTheSameOnEveryProcessorAndInParts) {
  for (const size_t size : {0, 1, 31, 32, 33, 64, 1000, 4096}) {
    const std::vector<std::byte> bytes = payload_of(size, size);
    const uint32_t portable = Checksum(7, Checksum::Engine::kPortable).add(bytes).value();
    EXPECT_EQ(Checksum(7).add(bytes).value(), portable);
    const size_t cut = round_down(size / 2, Checksum::kStripe);
    const ConstBytes all = bytes;
    EXPECT_EQ(Checksum(7).add(all.first(cut)).add(all.subspan(cut)).value(), portable);
  }
}

// The value comes from a bitwise implementation of the description in base/checksum.h.
TEST(Checksum, IsAsSpecified) {
  EXPECT_EQ(Checksum().add(std::vector(100, std::byte{'x'})).value(), 0x27437221U);
}

TEST(Checksum, ChangesWithEveryBitAndWithTheLength) {
  std::vector<std::byte> bytes(100);
  const uint32_t original = Checksum().add(bytes).value();
  for (size_t bit = 0; bit < 8 * bytes.size(); ++bit) {
    bytes[bit / 8] = std::byte{1} << (bit % 8);
    EXPECT_NE(Checksum().add(bytes).value(), original) << bit;
    bytes[bit / 8] = {};
  }
  EXPECT_NE(Checksum().add(std::span(bytes).first(99)).value(), original);
}

TEST(DramFile, AllocatesEveryPageOfALargeArena) {
  const ArenaFile file(65 * kMiB + 64);
  struct stat status{};
  ASSERT_EQ(fstat(file.read_only_fd(), &status), 0);
  EXPECT_GE(static_cast<size_t>(status.st_blocks) * 512, file.arena().size());
}

TEST(DramFile, GivesClientsTheArenaOnlyToRead) {
  const Fd fd = new_dram_file();
  const ArenaFile file(kFileArena, fd.get());
  file.arena()[5] = std::byte{42};
  char byte = 0;
  EXPECT_EQ(pread(file.read_only_fd(), &byte, 1, static_cast<off_t>(file.arena_offset()) + 5), 1);
  EXPECT_EQ(byte, 42);
  EXPECT_EQ(mmap(nullptr, 1, PROT_WRITE, MAP_SHARED, file.read_only_fd(), 0), MAP_FAILED);
  struct stat status{};
  ASSERT_EQ(fstat(fd.get(), &status), 0);
  EXPECT_EQ(status.st_mode & 0777, 0600U);
}

TEST(DramFile, RefusesAndKeepsAFileThatItCannotUse) {
  const Fd file = new_dram_file();
  ASSERT_EQ(refusal_of(file), "");
  EXPECT_NE(refusal_of(file, 2 * kFileArena).find("another size"), std::string::npos);
  for (off_t at = 0; at < 32; ++at) {
    flip_bit(file, at);
    EXPECT_NE(refusal_of(file).find("damaged"), std::string::npos) << at;
    flip_bit(file, at);
  }
  const Fd foreign = new_dram_file();
  ASSERT_EQ(ftruncate(foreign.get(), kHugePageBytes), 0);
  flip_bit(foreign, kMiB);
  EXPECT_NE(refusal_of(foreign).find("not a DRAM file"), std::string::npos);
}

TEST(DramFile, StartsAgainWhereItsCreationStopped) {
  const Fd file = new_dram_file();
  ASSERT_EQ(ftruncate(file.get(), kHugePageBytes), 0);
  flip_bit(file, 8);  // The version is written, but not the magic.
  EXPECT_FALSE(ArenaFile(kFileArena, file.get()).was_incomplete());
  EXPECT_FALSE(ArenaFile(kFileArena, file.get()).was_incomplete());
  ASSERT_EQ(ftruncate(file.get(), kHugePageBytes), 0);
  EXPECT_TRUE(ArenaFile(kFileArena, file.get()).was_incomplete());
}

TEST(DramFile, KeepsBlocksInSeveralPiecesOverManyRestarts) {
  const Fd file = new_dram_file();
  Random random(1);
  size_t left = 0;
  size_t in_pieces = 0;
  for (uint32_t number = 1; number < 5000;) {
    RecordedArena process(file);
    EXPECT_EQ(process.blocks.size(), left);
    EXPECT_EQ(process.records.unverified_blocks(), left);
    EXPECT_EQ(process.found.damaged_records, 0U);
    process.expect_whole_blocks();
    for (const auto& block : process.blocks) in_pieces += process.pieces_of(block.first).size() > 1;
    for (int i = 0; i < 300; ++i) process.put_evicting(number++, random);
    left = process.blocks.size();
  }
  EXPECT_GT(in_pieces, 100U);
}

TEST(DramFile, GrowsItsRecordArea) {
  const Fd file = new_dram_file();
  constexpr uint32_t kCount = 60'000;
  {
    ArenaFile arena(kFileArena, file.get());
    RecordTable table(arena);
    table.load([](const auto&) { FAIL(); });
    ASSERT_LT(table.capacity(), kCount);
    for (uint32_t i = 0; i < kCount; ++i) ASSERT_NE(table.add(2, i, payload_of(i, 8)), 0U);
  }
  ArenaFile arena(kFileArena, file.get());
  uint32_t whole = 0;
  const uint64_t lost = RecordTable(arena).load([&](const RecordTable::Record& record) {
    whole += std::ranges::equal(record.body, payload_of(record.stamp, 8));
  });
  EXPECT_EQ(whole, kCount);
  EXPECT_EQ(lost, 0U);
}

TEST(DramFile, GoesOnWhenItCannotGrow) {
  const Fd file(memfd_create("test", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  ArenaFile arena(kFileArena, file.get());
  ASSERT_EQ(fcntl(file.get(), F_ADD_SEALS, F_SEAL_GROW), 0);
  RecordTable table(arena);
  table.load([](const auto&) {});
  size_t added = 0;
  while (table.add(2, 0, {}) != RecordTable::kNone) ++added;
  EXPECT_EQ(added, table.capacity() - 1);
  table.erase(7);
  EXPECT_EQ(table.add(2, 0, {}), 7U);
}

TEST(DramFile, ErasesANameWithItsLastBlock) {
  const Fd file = new_dram_file();
  {
    RecordedArena process(file);
    for (const uint32_t number : {5, 10}) ASSERT_TRUE(process.put(number));
    process.evict(5);
  }
  EXPECT_NE(contents_of(file).find("session ."), std::string::npos);
  RecordedArena process(file);
  process.evict(10);
  EXPECT_EQ(contents_of(file).find("session ."), std::string::npos);
  EXPECT_EQ(contents_of(file).find("the namespace"), std::string::npos);
}

TEST(DramFile, FinishesAPurgeThatAKillInterrupted) {
  const Fd file = new_dram_file();
  {
    RecordedArena process(file);
    ASSERT_TRUE(process.put(5));
    process.records.mark_purged(RecordedArena::ids_of(5));
    EXPECT_EQ(contents_of(file).find("session ."), std::string::npos);
    process.records.update(5, {9, true});
    process.records.raise_purge_serial(11);
    process.records.raise_purge_serial(10);
  }
  RecordedArena process(file);
  EXPECT_TRUE(process.blocks.empty());
  EXPECT_EQ(std::ranges::count(process.arena.memory(), std::byte{0}),
            std::ssize(process.arena.memory()));
  EXPECT_EQ(process.found.damaged_records, 0U);
  EXPECT_EQ(process.records.purge_serial(), 11U);
}

TEST(DramFile, ReportsADamagedRecordAndNeverUsesIt) {
  Random random(2);
  size_t noticed = 0;
  for (int trial = 0; trial < 200; ++trial) {
    const Fd file = new_dram_file();
    size_t stored = 0;
    {
      RecordedArena process(file, 32 * kKiB);
      for (uint32_t number = 1; number < 60; ++number) process.put_evicting(number, random);
      stored = process.blocks.size();
    }
    flip_bit(file, kFirstSlot + random.below(40 * RecordTable::kSlotBytes), random.below(8));
    RecordedArena process(file, 32 * kKiB);
    process.expect_whole_blocks();
    EXPECT_TRUE(process.blocks.size() == stored || process.found.damaged_records > 0);
    noticed += process.blocks.size() < stored;
    for (uint32_t number = 60; number < 120; ++number) process.put_evicting(number, random);
    process.expect_whole_blocks();
  }
  EXPECT_GT(noticed, 50U);
}

ptrdiff_t thread_count() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
}

TEST(DramFile, HoldsOnlyWholeBlocksAfterAKillAtAnyMoment) {
  const Fd file = new_dram_file();
  void* shared = mmap(nullptr, 4, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  auto& last_put = *new (shared) std::atomic<uint32_t>(0);
  Random random(3);
  for (int round = 0; round < 40; ++round) {
    const uint32_t first = last_put + 2;
    // ThreadSanitizer lets no child start a thread, so the parent opens the file for it.
    const ptrdiff_t threads = thread_count();
    RecordedArena doomed(file);
    // The child would inherit any lock of the allocator that the arena's own thread holds.
    while (thread_count() > threads) std::this_thread::yield();
    const pid_t child = fork();
    if (child == 0) {
      for (uint32_t number = first;; last_put = number++) {
        // The newest blocks stay, so that the parent knows of some that must be there.
        while (!doomed.put(number)) {
          doomed.evict(std::next(doomed.blocks.begin(), random.below(50))->first);
        }
      }
    }
    for (const uint32_t goal = first + random.between(1, 500); last_put < goal;) {
      ASSERT_EQ(waitpid(child, nullptr, WNOHANG), 0);
      std::this_thread::yield();
    }
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
    RecordedArena process(file);
    EXPECT_EQ(process.found.damaged_records, 0U);
    EXPECT_TRUE(process.blocks.contains(last_put));
    process.expect_whole_blocks();
  }
  munmap(shared, 4);
}

TEST(DramFile, FallsBackToTheOlderSnapshot) {
  const Fd fd = new_dram_file();
  ArenaFile file(kFileArena, fd.get());
  EXPECT_EQ(load_snapshot(file), "");
  for (const char* text : {"first", "second", "third"}) {
    save_snapshot(file, text);
    EXPECT_EQ(load_snapshot(file), text);
  }
  flip_bit(fd, static_cast<off_t>(contents_of(fd).find("third")));
  EXPECT_EQ(load_snapshot(file), "second");
  save_snapshot(file, std::string(kMaxSnapshotBytes, 'x'));
  EXPECT_EQ(load_snapshot(file).size(), kMaxSnapshotBytes);
}

}  // namespace
}  // namespace ctxmem
