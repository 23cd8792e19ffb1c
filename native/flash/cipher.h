// AES-256-GCM for one segment.
//
// The key is derived from the segment's random salt, and each nonce is an offset in the segment. A
// segment is written once, by one process, and never after a failed write, so no key is ever used
// twice with the same nonce.
#pragma once

#include <array>
#include <memory>
#include <string>

#include "base/bytes.h"

namespace ctxmem::flash {

constexpr size_t kTagBytes = 16;

using Secret = std::array<uint8_t, 32>;

// All that a segment's keys are derived from.
struct SegmentKey {
  Secret master{};
  Secret salt{};
  bool encrypts = true;  // if not, bytes stay in the clear and are only checked for damage

  bool operator==(const SegmentKey&) const = default;
};

// Not thread-safe. Input and output must not overlap.
class Cipher {
 public:
  // OpenSSL uses the AES instructions of x86 and Arm, but x86's 512-bit ones only from version 3.1
  // on. Intel's library has those, and is three times as fast as OpenSSL 3.0 with them.
  enum class Library : uint8_t { kOpenSsl, kIpsecMb };
  static Library fastest();

  static std::unique_ptr<Cipher> derive(const SegmentKey& key, std::string_view purpose,
                                        Library library = fastest());
  virtual ~Cipher() = default;

  // `out` is kTagBytes longer than `plain`.
  virtual void seal(uint64_t offset, ConstBytes plain, ConstBytes associated, Bytes out) = 0;
  // False if the bytes are not what was sealed, and then `out` holds nothing of use.
  [[nodiscard]] bool open(uint64_t offset, ConstBytes sealed, ConstBytes associated, Bytes out) {
    return sealed.size() == out.size() + kTagBytes && verify(offset, sealed, associated, out);
  }

 private:
  virtual bool verify(uint64_t offset, ConstBytes sealed, ConstBytes associated, Bytes out) = 0;
};

}  // namespace ctxmem::flash
