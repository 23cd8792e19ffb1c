// TLS 1.3's record layer (RFC 8446, section 5), under the keys of a handshake by OpenSSL.
//
// SSL_write and SSL_read copy each byte once more at each end, and wait for memory while the
// cipher idles. Here the cipher reads the arena and writes the caller's buffer itself.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "base/bytes.h"

struct evp_cipher_ctx_st;

namespace ctxmem {

// What a handshake has agreed.
struct TlsKeys {
  std::string cipher;  // OpenSSL's names
  std::string digest;
  std::vector<uint8_t> sending;  // traffic secrets
  std::vector<uint8_t> receiving;
};

// Encrypts and decrypts records in buffers, and touches no socket. Once a call has thrown Broken,
// the object must not be used again.
class TlsRecords {
 public:
  // RFC 8446 allows an AES-GCM key 2^24.5 records.
  explicit TlsRecords(const TlsKeys& keys, uint64_t records_per_key = uint64_t{1} << 22);

  // Takes as much as there is room for, and returns how much that was.
  size_t seal(ConstBytes plain);
  ConstBytes take_output();

  // Where bytes from the peer go. It is not empty after open() has returned 0.
  Bytes input_room();
  void add_input(size_t size) { input_end_ += size; }
  // Returns 0 if no whole record has arrived. It may write to all of `plain`, also if it throws.
  size_t open(Bytes plain);
  bool has_buffered() const { return !opened_.empty() || input_begin_ < input_end_; }

 private:
  class Direction {
   public:
    Direction(const TlsKeys& keys, bool sending);
    Direction(const Direction&) = delete;
    Direction& operator=(const Direction&) = delete;
    ~Direction();

    void next_key();
    // A record is its header, then pieces, then its tag.
    void begin(ConstBytes header);
    void apply(ConstBytes from, std::byte* to);
    void finish(Bytes tag);
    uint64_t records() const { return sequence_; }

   private:
    void derive();

    std::string digest_;
    std::vector<uint8_t> secret_;
    bool sending_;
    std::unique_ptr<evp_cipher_ctx_st, void (*)(evp_cipher_ctx_st*)> cipher_;
    std::array<uint8_t, 12> iv_{};
    uint64_t sequence_ = 0;
  };

  void seal_record(uint8_t type, ConstBytes content);
  // The content of the next record if it is application data, which lies in `plain` if it fits.
  ConstBytes open_record(size_t length, Bytes plain);
  void act_on(uint8_t type, ConstBytes content);

  Direction sending_;
  Direction receiving_;
  uint64_t records_per_key_;
  bool update_requested_ = false;
  std::unique_ptr<std::byte[]> output_;
  size_t output_end_ = 0;
  std::unique_ptr<std::byte[]> input_;
  size_t input_begin_ = 0;
  size_t input_end_ = 0;
  ConstBytes opened_;  // in the input, and not yet asked for
};

}  // namespace ctxmem
