#include "base/checksum.h"

#include <cstring>

#if defined(__x86_64__)
#include <nmmintrin.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include "base/check.h"

namespace ctxmem {
namespace {

using CrcRegisters = std::array<uint32_t, 4>;
using Stripe = std::array<uint64_t, 4>;
using Advance = void (*)(CrcRegisters&, ConstBytes);

constexpr std::array<uint32_t, 256> kCrcTable = [] {
  constexpr uint32_t kCastagnoli = 0x82f63b78;
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    uint32_t crc = byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) != 0 ? kCastagnoli : 0);
    table[byte] = crc;
  }
  return table;
}();

uint64_t word_at(const std::byte* at) {
  uint64_t word = 0;
  std::memcpy(&word, at, sizeof word);
  return word;
}

void advance_portably(CrcRegisters& registers, ConstBytes stripes) {
  for (size_t at = 0; at < stripes.size(); ++at) {
    uint32_t& crc = registers[at / sizeof(uint64_t) % registers.size()];
    crc = kCrcTable[(crc ^ static_cast<uint8_t>(stripes[at])) & 0xff] ^ (crc >> 8);
  }
}

#if defined(__x86_64__)

#define CRC_TARGET [[gnu::target("sse4.2")]]
CRC_TARGET inline uint64_t crc_word(uint64_t crc, uint64_t word) {
  return _mm_crc32_u64(crc, word);
}
bool has_crc_instruction() { return __builtin_cpu_supports("sse4.2"); }

#elif defined(__aarch64__)

// GCC and Clang name the intrinsic and its target differently, but share this assembly.
#define CRC_TARGET
inline uint64_t crc_word(uint64_t crc, uint64_t word) {
  asm(".arch_extension crc\n\tcrc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(word));
  return crc;
}
bool has_crc_instruction() { return (getauxval(AT_HWCAP) & HWCAP_CRC32) != 0; }

#endif

#ifdef CRC_TARGET
CRC_TARGET void advance_in_hardware(CrcRegisters& registers, ConstBytes stripes) {
  Stripe crc{registers[0], registers[1], registers[2], registers[3]};
  const std::byte* const end = stripes.data() + stripes.size();
  for (const std::byte* at = stripes.data(); at != end; at += sizeof(Stripe)) {
    crc = {crc_word(crc[0], word_at(at)), crc_word(crc[1], word_at(at + 8)),
           crc_word(crc[2], word_at(at + 16)), crc_word(crc[3], word_at(at + 24))};
  }
  for (size_t i = 0; i < crc.size(); ++i) registers[i] = static_cast<uint32_t>(crc[i]);
}
#endif

Advance fastest_advance() {
#ifdef CRC_TARGET
  static const bool kInHardware = has_crc_instruction();
  if (kInHardware) return advance_in_hardware;
#endif
  return advance_portably;
}

}  // namespace

Checksum::Checksum(uint32_t seed, Engine engine)
    : advance_(engine == Engine::kFastest ? fastest_advance() : advance_portably),
      registers_{~seed, ~0U, ~0U, ~0U} {}

Checksum& Checksum::add(ConstBytes part) {
  check(length_ % kStripe == 0);
  length_ += part.size();
  const size_t whole = round_down(part.size(), kStripe);
  advance_(registers_, part.first(whole));
  if (whole < part.size()) {
    std::array<std::byte, kStripe> padded{};
    std::memcpy(padded.data(), &part[whole], part.size() - whole);
    advance_(registers_, padded);
  }
  return *this;
}

uint32_t Checksum::value() const {
  const auto halves = std::bit_cast<std::array<uint64_t, 2>>(registers_);
  // The engines work on stripes, so each word goes through the first register of its own stripe.
  Registers folded{~0U};
  for (const uint64_t word : {halves[0], halves[1], length_}) {
    const Stripe stripe{word};
    advance_(folded, std::as_bytes(std::span(stripe)));
  }
  return ~folded[0];
}

}  // namespace ctxmem
