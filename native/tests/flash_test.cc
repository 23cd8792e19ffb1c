#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

#include "tests/memory_segment.h"
#include "tests/support.h"

namespace ctxmem::flash {
namespace {

using Loaded = Reader::Outcome;

const SegmentKey kKey{.master = {1, 2, 3}, .salt = {4, 5, 6}};

TEST(Cipher, EachLibraryOpensWhatTheOtherHasSealed) {
  const auto openssl = Cipher::derive(kKey, "purpose", Cipher::Library::kOpenSsl);
  const auto fastest = Cipher::derive(kKey, "purpose");
  Random random(1);
  for (int round = 0; round < 300; ++round) {
    const auto plain = payload_of(round, random.between(1, round < 250 ? 1200 : 70'000));
    const auto associated = payload_of(round + 1000, random.between(1, 900));
    const uint64_t offset = random.below(UINT32_MAX);
    std::vector<std::byte> sealed(plain.size() + kTagBytes);
    std::vector<std::byte> twin(sealed.size());
    openssl->seal(offset, plain, associated, sealed);
    fastest->seal(offset, plain, associated, twin);
    ASSERT_EQ(sealed, twin);
    for (Cipher* cipher : {openssl.get(), fastest.get()}) {
      std::vector<std::byte> opened(plain.size());
      EXPECT_FALSE(cipher->open(offset + 1, sealed, associated, opened));
      EXPECT_FALSE(cipher->open(offset, sealed, plain, opened));
      twin = sealed;
      twin[random.below(twin.size())] ^= std::byte{4};
      EXPECT_FALSE(cipher->open(offset, twin, associated, opened));
      ASSERT_TRUE(cipher->open(offset, sealed, associated, opened));
      ASSERT_EQ(opened, plain);
    }
  }
}

// The parameter says whether io_uring may be used.
class FlashReaderTest : public testing::TestWithParam<bool> {
 protected:
  FlashReaderTest() {
    Random random(2);
    for (uint8_t i = 0; i < 200; ++i) {
      segment.add(Codec(i % 5), random.between(1, i % 16 == 0 ? 200'000 : 20'000), i % 2);
    }
    std::filesystem::create_directory(directory);
    files.set(1, {MemorySegment::kSerial, kKey, segment.source});
  }
  ~FlashReaderTest() override { std::filesystem::remove_all(directory); }

  void move_to_disk() {
    const auto& bytes = segment.source->bytes;
    std::ofstream(file).write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
    disk->readable = true;
    files.set(1, {MemorySegment::kSerial, kKey, disk});
  }

  // Loads every `step`th block, last first, and checks the bytes of those that it got.
  Reader::Result load(size_t step = 1) {
    std::vector<Row> rows;
    for (size_t i = 0; i < segment.rows.size(); i += step) rows.push_back(segment.rows[i]);
    std::ranges::reverse(rows);
    Destination destination(rows, 5000);
    Reader::Result result =
        destination.load(reader, segment.origins, rows, std::vector<SegmentId>(rows.size(), 1));
    for (size_t i = 0; i < rows.size(); ++i) {
      if (result.outcomes[i] != Loaded::kFilled) continue;
      EXPECT_TRUE(destination.block(i) ==
                  MemorySegment::block_of((rows.size() - 1 - i) * step, rows[i].size));
    }
    std::ranges::reverse(result.outcomes);
    return result;
  }

  size_t filled(size_t step = 1) {
    return std::ranges::count(load(step).outcomes, Loaded::kFilled);
  }

  static int error_number(const Reader::SegmentErrors& trouble) {
    try {
      if (trouble.error) std::rethrow_exception(trouble.error);
    } catch (const std::system_error& error) {
      return error.code().value();
    }
    return 0;
  }

  const std::filesystem::path directory =
      std::filesystem::temp_directory_path() / ("ctxmem-test-" + std::to_string(random_u64()));
  const std::filesystem::path file = directory / segment_name(MemorySegment::kSerial);
  const std::shared_ptr<Source> disk = std::make_shared<DirectorySource>(directory, 1);
  MemorySegment segment{kKey};
  SegmentFiles files;
  Reader reader{files, GetParam()};
};

INSTANTIATE_TEST_SUITE_P(WithAndWithoutIoUring, FlashReaderTest, testing::Bool());

TEST_P(FlashReaderTest, LoadsEveryCodecInRunsAndScattered) {
  move_to_disk();
  EXPECT_EQ(filled(), 200U);
  const uint64_t all = disk->bytes_read;
  EXPECT_EQ(filled(50), 4U);
  EXPECT_LT(disk->bytes_read - all, all / 4);
}

TEST_P(FlashReaderTest, AFlippedBitCostsOneBlock) {
  segment.source->bytes[segment.rows[77].offset + 3] ^= std::byte{1};
  move_to_disk();
  Reader::Result result = load();
  EXPECT_EQ(result.outcomes[77], Loaded::kDamaged);
  EXPECT_EQ(std::ranges::count(result.outcomes, Loaded::kFilled), 199);
  EXPECT_EQ(result.troubles[1].damaged_blocks, 1U);
}

TEST_P(FlashReaderTest, ATruncatedFileCostsTheBlocksPastItsEnd) {
  segment.source->bytes.resize(segment.rows[150].offset + 1);
  move_to_disk();
  Reader::Result result = load();
  EXPECT_EQ(std::ranges::count(result.outcomes, Loaded::kFilled), 150);
  EXPECT_EQ(result.troubles[1].damaged_blocks, 50U);
  EXPECT_EQ(error_number(result.troubles[1]), 0);
}

TEST_P(FlashReaderTest, AFileThatCannotBeOpenedOrReadIsAnErrorAndNoDamage) {
  move_to_disk();
  std::filesystem::remove(file);
  EXPECT_EQ(error_number(load().troubles[1]), ENOENT);
  std::filesystem::create_directory(file);
  Reader::Result result = load();
  EXPECT_EQ(error_number(result.troubles[1]), EISDIR);
  EXPECT_EQ(std::ranges::count(result.outcomes, Loaded::kFailed), 200);
}

TEST_P(FlashReaderTest, ShortReadsAreCarriedOnAndABadSectorCostsOneRead) {
  segment.source->longest_read = 5000;
  EXPECT_EQ(filled(), 200U);
  segment.source->bad_offset = segment.rows[100].offset;
  Reader::Result result = load();
  EXPECT_EQ(result.outcomes[100], Loaded::kFailed);
  EXPECT_EQ(error_number(result.troubles[1]), EIO);
  EXPECT_GT(std::ranges::count(result.outcomes, Loaded::kFilled), 100);
  EXPECT_EQ(result.troubles[1].damaged_blocks, 0U);
}

TEST_P(FlashReaderTest, AFileStaysOpenUntilItIsIdleOrRemoved) {
  EXPECT_EQ(filled() + filled(), 400U);
  files.close_idle(*segment.source, Millis{60'000});
  files.close_idle(*disk, Millis{0});
  EXPECT_EQ(filled(), 200U);
  EXPECT_EQ(segment.source->opens, 1U);
  files.close_idle(*segment.source, Millis{0});
  EXPECT_EQ(filled(), 200U);
  EXPECT_EQ(segment.source->opens, 2U);
  files.remove(1);
  EXPECT_EQ(filled(), 0U);
}

TEST_P(FlashReaderTest, ASegmentThatMovesDuringAReadIsReadInItsNewPlace) {
  struct Vanishing final : Source {
    explicit Vanishing(std::function<void()> move) : Source(1), move(std::move(move)) {}
    std::unique_ptr<File> open(const std::string&) override {
      move();
      throw std::system_error(ENOENT, std::generic_category());
    }
    std::function<void()> move;
  };
  const auto source = std::make_shared<Vanishing>([&] { move_to_disk(); });
  source->readable = true;
  files.set(1, {MemorySegment::kSerial, kKey, source});
  const Reader::Result result = load();
  EXPECT_EQ(std::ranges::count(result.outcomes, Loaded::kFilled), 200);
  EXPECT_TRUE(result.troubles.empty());
}

TEST(SegmentFiles, KeepsOnlySoManyOpen) {
  const auto source = std::make_shared<MemorySource>();
  SegmentFiles files;
  std::vector<std::weak_ptr<File>> opened;
  for (SegmentId id = 1; id <= SegmentFiles::kMaxOpen + 10; ++id) {
    files.set(id, {id, kKey, source});
    opened.push_back(files.open(id, {id, kKey, source}));
  }
  EXPECT_EQ(std::ranges::count_if(opened, &std::weak_ptr<File>::expired), 10);
  EXPECT_TRUE(opened.front().expired());
  files.remove(static_cast<SegmentId>(opened.size()));
  EXPECT_TRUE(opened.back().expired());
}

}  // namespace
}  // namespace ctxmem::flash
