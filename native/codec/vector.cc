// The vector kernels: one source in the compiler's vector types, built for each instruction set.

#include <algorithm>
#include <vector>

#include "codec/kernel.h"

namespace ctxmem::codec {
namespace {

// These templates are compiled for the instruction set of the function that they are inlined into.
// They therefore pass no vector to a function, and make no masks, since GCC picks a mask's type
// before it inlines.

template <typename Words>
[[gnu::always_inline]] inline Bases peaks(ConstBytes tiles) {
  Bases highest{};
  for (size_t row = 0; row < kBases; ++row) {
    Words most{};
    for (size_t start = row * kRowBytes; start < tiles.size(); start += kBases * kRowBytes) {
      for (size_t at = 0; at < kRowBytes; at += sizeof(Words)) {
        Words rank;
        std::memcpy(&rank, &tiles[start + at], sizeof rank);
        rank = rank << 1 | rank >> 15;
        most = most > rank ? most : rank;
      }
    }
    std::array<uint16_t, sizeof(Words) / sizeof(uint16_t)> lanes;
    std::memcpy(lanes.data(), &most, sizeof most);
    uint16_t peak = 0;
#pragma GCC unroll 1  // left whole, the loop becomes a vector reduction
    for (const uint16_t lane : lanes) peak = std::max(peak, lane);
    highest[row] = peak;
  }
  return highest;
}

template <typename Words, unsigned bits>
[[gnu::always_inline]] inline void pack_tile(const Bases bases, const std::byte* tile,
                                             std::byte* packed, std::byte* outliers) {
  constexpr uint16_t kMask = (1U << bits) - 1;
  constexpr uint16_t kTop = 0x8000;
  // Adding this to half of an offset sets kTop exactly if the offset does not fit in `bits`.
  constexpr uint16_t kCarry = kTop - (1U << (bits - 1));
  for (size_t at = 0; at < kRowBytes; at += sizeof(Words)) {
    Words pending{};
    Words flags{};
#pragma GCC unroll 16
    for (unsigned row = 0; row < kRows; ++row) {
      const unsigned word = row * bits / 16;
      const unsigned shift = row * bits % 16;
      Words offset;
      std::memcpy(&offset, tile + row * kRowBytes + at, sizeof offset);
      offset = (offset << 1 | offset >> 15) - bases[row % kBases];
      flags = flags >> 1 | (((offset >> 1) + kCarry) & kTop);
      offset &= kMask;
      pending |= offset << shift;
      if (shift + bits >= 16) {
        std::memcpy(packed + word * kRowBytes + at, &pending, sizeof pending);
        pending = offset >> (16 - shift);
      }
    }
    std::memcpy(outliers + at, &flags, sizeof flags);
  }
}

template <typename Words, unsigned bits>
[[gnu::always_inline]] inline void unpack_tile(const Bases bases, const std::byte* packed,
                                               std::byte* tile) {
  constexpr uint16_t kMask = (1U << bits) - 1;
  for (size_t at = 0; at < kRowBytes; at += sizeof(Words)) {
    Words pending{};
#pragma GCC unroll 16
    for (unsigned row = 0; row < kRows; ++row) {
      const unsigned word = row * bits / 16;
      const unsigned shift = row * bits % 16;
      if (shift == 0) std::memcpy(&pending, packed + word * kRowBytes + at, sizeof pending);
      Words value = pending >> shift;
      if (shift + bits > 16) {
        std::memcpy(&pending, packed + (word + 1) * kRowBytes + at, sizeof pending);
        value |= pending << (16 - shift);
      }
      value = (value & kMask) + bases[row % kBases];
      value = value >> 1 | value << 15;
      std::memcpy(tile + row * kRowBytes + at, &value, sizeof value);
    }
  }
}

template <typename Words>
[[gnu::always_inline]] inline void pack(Format format, const Bases& bases, const std::byte* tile,
                                        std::byte* packed, std::byte* outliers) {
  if (format == Format::kBf16) {
    pack_tile<Words, bits_of(Format::kBf16)>(bases, tile, packed, outliers);
  } else {
    pack_tile<Words, bits_of(Format::kFp16)>(bases, tile, packed, outliers);
  }
}

template <typename Words>
[[gnu::always_inline]] inline void unpack(Format format, const Bases& bases,
                                          const std::byte* packed, std::byte* tile) {
  if (format == Format::kBf16) {
    unpack_tile<Words, bits_of(Format::kBf16)>(bases, packed, tile);
  } else {
    unpack_tile<Words, bits_of(Format::kFp16)>(bases, packed, tile);
  }
}

#ifdef __x86_64__
using Words256 = uint16_t __attribute__((vector_size(32)));
using Words512 = uint16_t __attribute__((vector_size(64)));

[[gnu::target("avx2")]] Bases peaks_avx2(ConstBytes tiles) { return peaks<Words256>(tiles); }

[[gnu::target("avx2")]] void pack_avx2(Format format, const Bases& bases, const std::byte* tile,
                                       std::byte* packed, std::byte* outliers) {
  pack<Words256>(format, bases, tile, packed, outliers);
}

[[gnu::target("avx2")]] void unpack_avx2(Format format, const Bases& bases, const std::byte* packed,
                                         std::byte* tile) {
  unpack<Words256>(format, bases, packed, tile);
}

[[gnu::target("avx512bw")]] Bases peaks_avx512(ConstBytes tiles) { return peaks<Words512>(tiles); }

[[gnu::target("avx512bw")]] void pack_avx512(Format format, const Bases& bases,
                                             const std::byte* tile, std::byte* packed,
                                             std::byte* outliers) {
  pack<Words512>(format, bases, tile, packed, outliers);
}

[[gnu::target("avx512bw")]] void unpack_avx512(Format format, const Bases& bases,
                                               const std::byte* packed, std::byte* tile) {
  unpack<Words512>(format, bases, packed, tile);
}
#endif

std::vector<Kernel> detect() {
  std::vector<Kernel> found{kScalar};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    found.push_back({"avx2", peaks_avx2, pack_avx2, unpack_avx2});
  }
  if (__builtin_cpu_supports("avx512bw")) {
    found.push_back({"avx512", peaks_avx512, pack_avx512, unpack_avx512});
  }
#elif defined(__aarch64__)
  // Every 64-bit Arm core has NEON.
  using Words128 = uint16_t __attribute__((vector_size(16)));
  found.push_back({"neon", peaks<Words128>, pack<Words128>, unpack<Words128>});
#endif
  return found;
}

}  // namespace

std::span<const Kernel> kernels() {
  // Never freed: threads may still be coding while the process exits.
  static const auto* const kFound = new std::vector<Kernel>(detect());
  return *kFound;
}

}  // namespace ctxmem::codec
