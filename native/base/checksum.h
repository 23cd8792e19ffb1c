#pragma once

#include <array>

#include "base/bytes.h"

namespace ctxmem {

// A 32-bit checksum that keeps up with memory. It is part of the DRAM file's format.
//
// The input is padded with zeros to a multiple of 32 bytes. Its 8-byte words are dealt in turn to
// four CRC-32C registers, because a processor can advance several at once. The registers start as
// all ones, and the first is XORed with the seed. The result is the CRC-32C of the four registers
// followed by the input's length as a u64.
class Checksum {
 public:
  static constexpr size_t kStripe = 32;

  // Both engines give the same result. Only tests need to choose.
  enum class Engine : uint8_t { kFastest, kPortable };

  explicit Checksum(uint32_t seed = 0, Engine engine = Engine::kFastest);

  // The size of every part but the last must be a multiple of kStripe.
  Checksum& add(ConstBytes part);
  uint32_t value() const;

 private:
  using Registers = std::array<uint32_t, 4>;

  void (*advance_)(Registers&, ConstBytes stripes);
  Registers registers_;
  uint64_t length_ = 0;
};

inline uint32_t checksum_of(std::span<const Bytes> parts) {
  Checksum checksum;
  for (const Bytes part : parts) checksum.add(part);
  return checksum.value();
}

}  // namespace ctxmem
