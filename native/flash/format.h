// How a segment's records and manifests are sealed. This comment specifies that part of stored
// format 1. ctxmem/tiers/format.py has the framing, and ctxmem/index/manifest.py the manifest.
//
// Sealed bytes are the AES-256-GCM ciphertext followed by its 16-byte tag. The key is HKDF-SHA256
// of the master key, with the segment's salt. The nonce is the sealed bytes' offset in the segment,
// as a little-endian integer of 12 bytes.
//
// For a record, the HKDF info is "ctxmem record v1 " followed by the tenant's name. The associated
// data is the block's key (16 bytes), its size (4), its codec (1) and its namespace.
//
// For a manifest, the HKDF info is "ctxmem manifest v1". The associated data is the first 20 bytes
// of its extent.
//
// Without encryption, the master key is 32 zeros and the bytes stay in the clear. The tag is then
// the GMAC of the associated data followed by those bytes.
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
