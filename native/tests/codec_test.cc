// Needs nothing but native/codec, so that scripts/test-arm can build it alone.

#include "codec/codec.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "codec/chunk.h"

namespace ctxmem::codec {
namespace {

// Every buffer is a vector of the exact size, so that ASan sees any access past its end.
using Data = std::vector<std::byte>;
constexpr std::array kFormats{Format::kBf16, Format::kFp16};

Data noise(size_t size, unsigned seed) {
  std::mt19937 random(seed);
  Data data(size);
  for (std::byte& byte : data) byte = static_cast<std::byte>(random());
  return data;
}

// As in KV, each lower exponent is half as common. Integers only, to be alike on every machine.
Data kv_like(Format format, size_t size, unsigned seed = 1) {
  std::mt19937 random(seed);
  const unsigned mantissa = bits_of(format) - 4;
  const unsigned bias = 0x3fff >> mantissa;
  Data data = noise(size, seed);
  for (size_t i = 0; i < size / 2; ++i) {
    const unsigned exponent = bias + 1 - std::countr_zero(random() | 0x1000);
    const unsigned rest = load_word(data.data(), i) & (0x8000 | ((1U << mantissa) - 1));
    store_word(data.data(), i, rest | exponent << mantissa);
  }
  return data;
}

Data with_huge_channel(Format format, Data data) {
  for (size_t i = 5; i < data.size() / 2; i += 64) {
    store_word(data.data(), i, load_word(data.data(), i) + (12U << (bits_of(format) - 4)));
  }
  return data;
}

// A chunk of each kind, a short chunk and an odd tail.
Data mixture(Format format) {
  Data data = kv_like(format, kChunkBytes);
  for (const Data& part : {noise(kChunkBytes, 2), Data(kChunkBytes),
                           with_huge_channel(format, kv_like(format, kChunkBytes, 3)),
                           kv_like(format, kTileBytes + 77, 4)}) {
    data.insert(data.end(), part.begin(), part.end());
  }
  return data;
}

Data encoded(Format format, ConstBytes source, const Kernel& kernel = kScalar) {
  Data out(source.size() + source.size() / kTileBytes * sizeof kVerbatim);
  const size_t size = encode(format, source, out, kernel).value();
  return {out.begin(), out.begin() + size};
}

std::optional<Data> decoded(Format format, ConstBytes source, size_t size, const Kernel& kernel) {
  const Data exact(source.begin(), source.end());
  Data out(size, std::byte{0xee});
  if (!decode(format, exact, out, kernel)) return std::nullopt;
  return out;
}

testing::AssertionResult all_kernels_agree(Format format, const Data& source) {
  const Data expected = encoded(format, source);
  for (const Kernel& kernel : kernels()) {
    if (encoded(format, source, kernel) != expected ||
        decoded(format, expected, source.size(), kernel) != source) {
      return testing::AssertionFailure() << kernel.name << " on " << source.size() << " bytes";
    }
  }
  return testing::AssertionSuccess();
}

uint64_t fnv1a(ConstBytes bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const std::byte byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  return hash;
}

class Codec : public testing::TestWithParam<Format> {
 protected:
  const Format format = GetParam();
};

INSTANTIATE_TEST_SUITE_P(Each, Codec, testing::ValuesIn(kFormats), [](const auto& test) {
  return test.param == Format::kBf16 ? "Bf16" : "Fp16";
});

TEST(CodecKernels, TheWidestComesLast) {
#ifdef __aarch64__
  EXPECT_EQ(kernels().back().name, "neon");
#elif defined(__x86_64__)
  const char* narrower = __builtin_cpu_supports("avx2") ? "avx2" : "scalar";
  EXPECT_EQ(kernels().back().name, __builtin_cpu_supports("avx512bw") ? "avx512" : narrower);
#endif
  EXPECT_EQ(kernels().front().name, "scalar");
}

TEST_P(Codec, WritesTheSameBytesOnEveryMachine) {
  const uint64_t golden = format == Format::kBf16 ? 0xae812e3b3eab83d3 : 0x9632b70e104d408f;
  for (const Kernel& kernel : kernels()) {
    EXPECT_EQ(fnv1a(encoded(format, mixture(format), kernel)), golden) << kernel.name;
  }
}

TEST_P(Codec, KernelsMatchOnEveryBitPatternInEveryRow) {
  Data tile(kTileBytes), expected(packed_tile_bytes(format) + kRowBytes), back(kTileBytes);
  Data packed = expected, expected_back = back;
  const size_t flags = packed_tile_bytes(format);
  const Bases bases{0, 1, 0x7801, 0x7fff, 0x8000, 0xf800, 0xfc37, 0xffff};
  for (size_t first = 0; first < 0x10000; first += kColumns) {
    for (size_t i = 0; i < kRows * kColumns; ++i) {
      store_word(tile.data(), i, first + i % kColumns + i / kColumns * 4099);
    }
    kScalar.pack(format, bases, tile.data(), expected.data(), &expected[flags]);
    kScalar.unpack(format, bases, tile.data(), expected_back.data());
    for (const Kernel& kernel : kernels().subspan(1)) {
      kernel.pack(format, bases, tile.data(), packed.data(), &packed[flags]);
      kernel.unpack(format, bases, tile.data(), back.data());
      ASSERT_TRUE(packed == expected && back == expected_back) << kernel.name << " " << first;
      ASSERT_EQ(kernel.peaks(tile), kScalar.peaks(tile)) << kernel.name << " " << first;
    }
  }
}

TEST_P(Codec, EveryBitPatternSurvivesPackedAndPatched) {
  // Among its neighbours a pattern is packed; scattered among ordinary values, most are patched.
  Data sorted(0x10000 * 4);
  for (size_t i = 0; i < sorted.size() / 2; ++i) store_word(sorted.data(), i, i / 2);
  Data scattered = kv_like(format, 0x10000 * 31 * 2);
  for (size_t i = 0; i < 0x10000; ++i) store_word(scattered.data(), i * 31, i);
  for (const Data& source : {sorted, scattered}) {
    EXPECT_LT(encoded(format, source, kernels().back()).size(), source.size() * 0.95);
    EXPECT_TRUE(all_kernels_agree(format, source));
  }
}

TEST_P(Codec, TakesEveryLength) {
  const Data source = kv_like(format, kChunkBytes + kTileBytes + 1);
  for (size_t size = 0; size <= source.size(); ++size) {
    ASSERT_TRUE(all_kernels_agree(format, {source.begin(), source.begin() + size}));
  }
}

TEST_P(Codec, TakesEveryAlignment) {
  const Data source = mixture(format);
  const Data expected = encoded(format, source);
  for (const Kernel& kernel : kernels()) {
    for (size_t skew = 0; skew < 64; ++skew) {
      Data plain_room(skew + source.size()), coded_room(63 - skew + expected.size());
      const Bytes plain = Bytes(plain_room).last(source.size());
      const Bytes coded = Bytes(coded_room).last(expected.size());
      std::ranges::copy(source, plain.begin());
      ASSERT_EQ(encode(format, plain, coded, kernel), expected.size());
      ASSERT_TRUE(std::ranges::equal(coded, expected));
      std::ranges::fill(plain, std::byte{0xee});
      ASSERT_TRUE(decode(format, coded, plain, kernel));
      ASSERT_TRUE(std::ranges::equal(plain, source));
    }
  }
}

TEST_P(Codec, ShrinksKvEvenWithAHugeChannel) {
  const Data source = kv_like(format, 16 * kChunkBytes);
  for (const Data& data : {source, with_huge_channel(format, source)}) {
    EXPECT_LT(16.0 * encoded(format, data).size() / data.size(), bits_of(format) + 0.5);
  }
}

TEST_P(Codec, RefusesEveryOutputThatIsTooShort) {
  const Data source = mixture(format);
  for (size_t size = 0, needed = encoded(format, source).size(); size < needed; ++size) {
    Data out(size);
    ASSERT_FALSE(encode(format, source, out)) << size;
  }
}

TEST_P(Codec, RejectsInputOfAnyOtherLength) {
  const size_t size = mixture(format).size();
  Data coded = encoded(format, mixture(format));
  for (size_t cut = 0; cut < coded.size(); ++cut) {
    ASSERT_FALSE(decoded(format, ConstBytes(coded).first(cut), size, kernels().back())) << cut;
  }
  coded.emplace_back();
  EXPECT_FALSE(decoded(format, coded, size, kernels().back()));
}

TEST_P(Codec, RejectsPatchesOutOfRange) {
  const auto accepts = [&](size_t patches, uint16_t last) {
    Data coded(sizeof(ChunkHeader) + packed_tile_bytes(format) + patches * kPatchBytes);
    store_word(coded.data(), 0, patches);
    store_word(coded.data(), coded.size() / 2 - 1, last);
    return decoded(format, coded, kTileBytes, kScalar).has_value();
  };
  const size_t most = max_patches(format, kTileBytes);
  EXPECT_TRUE(accepts(most, kTileBytes / 2 - 1));
  EXPECT_FALSE(accepts(most, kTileBytes / 2));
  EXPECT_FALSE(accepts(most + 1, 0));
  EXPECT_EQ(accepts(1, 4 << kIndexBits), format == Format::kBf16);
}

TEST_P(Codec, KernelsAgreeOnGarbage) {
  const size_t size = mixture(format).size();
  const Data good = encoded(format, mixture(format));
  std::mt19937 random(5);
  size_t accepted = 0;
  constexpr size_t kRounds = 500;
  for (size_t round = 0; round < kRounds; ++round) {
    Data bad = round % 10 == 0 ? noise(good.size(), round) : good;
    for (size_t i = 0; i < round; ++i) {
      const size_t at = random() % bad.size();
      bad[at] = static_cast<std::byte>(random());
    }
    const auto expected = decoded(format, bad, size, kScalar);
    accepted += static_cast<size_t>(expected.has_value());
    for (const Kernel& kernel : kernels().subspan(1)) {
      ASSERT_TRUE(decoded(format, bad, size, kernel) == expected) << kernel.name << " " << round;
    }
  }
  EXPECT_GT(accepted, 10U);
  EXPECT_LT(accepted, kRounds - 10);
}

}  // namespace
}  // namespace ctxmem::codec
