// The bytes of a segment's records and manifests, as docs/storage.md specifies them.
#pragma once

#include "flash/cipher.h"
#include "store/tier_port.h"

namespace ctxmem::flash {

constexpr std::string_view kManifestPurpose = "ctxmem manifest v1";

std::string segment_name(uint64_t serial);

std::string encode_manifest(std::span<const Origin> origins, std::span<const Row> rows);
// An upper bound on the size of that.
size_t manifest_bytes(std::span<const Origin> origins, size_t rows);

// Seals and opens the records of one segment after another. It keeps the ciphers of the segment
// that it saw last, since deriving one takes as long as opening a small record. Not thread-safe.
class RecordCipher {
 public:
  // `row` has the record's offset and length, and `out` is that long.
  void seal(const SegmentKey& key, const Row& row, std::string_view space, ConstBytes payload,
            Bytes out);
  [[nodiscard]] bool open(const SegmentKey& key, const Row& row, std::string_view space,
                          ConstBytes sealed, Bytes payload);

 private:
  Cipher& cipher_for(const SegmentKey& key, std::string_view space);
  // These bytes are authenticated with the record, so that it cannot pass for another block.
  ConstBytes identity_of(const Row& row, std::string_view space);

  SegmentKey key_;
  std::map<std::string, std::unique_ptr<Cipher>, std::less<>> by_tenant_;
  std::string identity_;
};

}  // namespace ctxmem::flash
