#include "wire/tls_records.h"

#include <openssl/core_names.h>
#include <openssl/evp.h>
#include <openssl/kdf.h>
#include <openssl/ssl.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "wire/errors.h"

namespace ctxmem {
namespace {

constexpr size_t kHeader = 5;
constexpr size_t kTag = 16;
constexpr size_t kMaxContent = 16 * kKiB;
constexpr size_t kMaxBody = kMaxContent + 1 + kTag;
constexpr size_t kMaxRecord = kHeader + kMaxBody;
// This is large enough to need few system calls, and small enough to stay in the core's cache.
constexpr size_t kBuffer = 16 * kMaxRecord;

enum ContentType : uint8_t { kAlert = 21, kHandshake = 22, kData = 23 };
enum HandshakeType : uint8_t { kTicket = 4, kKeyUpdate = 24 };
constexpr std::array<uint8_t, 5> kKeyUpdateMessage{kKeyUpdate, 0, 0, 1, 0};

void expect_of_openssl(bool succeeded) {
  if (!succeeded) throw Broken("TLS: the cipher has failed");
}

void expect_of_peer(bool condition, const char* what) {
  if (!condition) throw Untrusted(std::string("TLS: ") + what);
}

const uint8_t* raw(const std::byte* bytes) { return reinterpret_cast<const uint8_t*>(bytes); }
uint8_t* raw(std::byte* bytes) { return reinterpret_cast<uint8_t*>(bytes); }

// HKDF-Expand-Label, with no context.
void expand(std::string digest, std::vector<uint8_t>& secret, std::string label,
            std::span<uint8_t> out) {
  const std::unique_ptr<EVP_KDF, void (*)(EVP_KDF*)> kdf(
      EVP_KDF_fetch(nullptr, OSSL_KDF_NAME_TLS1_3_KDF, nullptr), EVP_KDF_free);
  const std::unique_ptr<EVP_KDF_CTX, void (*)(EVP_KDF_CTX*)> context(EVP_KDF_CTX_new(kdf.get()),
                                                                     EVP_KDF_CTX_free);
  int mode = EVP_KDF_HKDF_MODE_EXPAND_ONLY;
  std::string prefix = "tls13 ";
  const std::array parameters{
      OSSL_PARAM_construct_int(OSSL_KDF_PARAM_MODE, &mode),
      OSSL_PARAM_construct_utf8_string(OSSL_KDF_PARAM_DIGEST, digest.data(), 0),
      OSSL_PARAM_construct_octet_string(OSSL_KDF_PARAM_KEY, secret.data(), secret.size()),
      OSSL_PARAM_construct_octet_string(OSSL_KDF_PARAM_PREFIX, prefix.data(), prefix.size()),
      OSSL_PARAM_construct_octet_string(OSSL_KDF_PARAM_LABEL, label.data(), label.size()),
      OSSL_PARAM_construct_end()};
  expect_of_openssl(context && !secret.empty() &&
                    EVP_KDF_derive(context.get(), out.data(), out.size(), parameters.data()) == 1);
}

}  // namespace

TlsRecords::Direction::Direction(const TlsKeys& keys, bool sending)
    : digest_(keys.digest),
      secret_(sending ? keys.sending : keys.receiving),
      sending_(sending),
      cipher_(EVP_CIPHER_CTX_new(), EVP_CIPHER_CTX_free) {
  const std::unique_ptr<EVP_CIPHER, void (*)(EVP_CIPHER*)> cipher(
      EVP_CIPHER_fetch(nullptr, keys.cipher.c_str(), nullptr), EVP_CIPHER_free);
  expect_of_openssl(
      cipher_ && cipher &&
      EVP_CipherInit_ex2(cipher_.get(), cipher.get(), nullptr, nullptr, sending, nullptr) == 1);
  derive();
}

TlsRecords::Direction::~Direction() { OPENSSL_cleanse(secret_.data(), secret_.size()); }

void TlsRecords::Direction::derive() {
  std::array<uint8_t, EVP_MAX_KEY_LENGTH> key{};
  expand(digest_, secret_, "key",
         std::span(key).first(EVP_CIPHER_CTX_get_key_length(cipher_.get())));
  expand(digest_, secret_, "iv", iv_);
  expect_of_openssl(EVP_CipherInit_ex2(cipher_.get(), nullptr, key.data(), nullptr, -1, nullptr) ==
                    1);
  OPENSSL_cleanse(key.data(), key.size());
  sequence_ = 0;
}

void TlsRecords::Direction::next_key() {
  std::vector<uint8_t> next(secret_.size());
  expand(digest_, secret_, "traffic upd", next);
  OPENSSL_cleanse(secret_.data(), secret_.size());
  secret_ = std::move(next);
  derive();
}

void TlsRecords::Direction::begin(ConstBytes header) {
  std::array<uint8_t, 12> nonce = iv_;
  for (size_t i = 0; i < sizeof sequence_; ++i)
    nonce[11 - i] ^= static_cast<uint8_t>(sequence_ >> (8 * i));
  ++sequence_;
  expect_of_openssl(
      EVP_CipherInit_ex2(cipher_.get(), nullptr, nullptr, nonce.data(), -1, nullptr) == 1);
  apply(header, nullptr);
}

// Without an output buffer, the bytes are only authenticated.
void TlsRecords::Direction::apply(ConstBytes from, std::byte* to) {
  int written = 0;
  expect_of_openssl(from.empty() ||
                    EVP_CipherUpdate(cipher_.get(), raw(to), &written, raw(from.data()),
                                     static_cast<int>(from.size())) == 1);
}

void TlsRecords::Direction::finish(Bytes tag) {
  const auto pass_tag = [&](int how) {
    expect_of_openssl(EVP_CIPHER_CTX_ctrl(cipher_.get(), how, kTag, tag.data()) == 1);
  };
  std::array<uint8_t, EVP_MAX_BLOCK_LENGTH> nothing{};
  int written = 0;
  if (!sending_) pass_tag(EVP_CTRL_AEAD_SET_TAG);
  expect_of_peer(EVP_CipherFinal_ex(cipher_.get(), nothing.data(), &written) == 1,
                 "a record is not what was sent");
  if (sending_) pass_tag(EVP_CTRL_AEAD_GET_TAG);
}

TlsRecords::TlsRecords(const TlsKeys& keys, uint64_t records_per_key)
    : sending_(keys, true),
      receiving_(keys, false),
      records_per_key_(records_per_key),
      output_(std::make_unique_for_overwrite<std::byte[]>(kBuffer + kMaxRecord)),
      input_(std::make_unique_for_overwrite<std::byte[]>(kBuffer)) {}

size_t TlsRecords::seal(ConstBytes plain) {
  size_t taken = 0;
  // The buffer has room for one record beyond kBuffer; a key update must fit before that.
  while (taken < plain.size() &&
         output_end_ + kHeader + sizeof kKeyUpdateMessage + 1 + kTag <= kBuffer) {
    if (std::exchange(update_requested_, false) || sending_.records() >= records_per_key_) {
      seal_record(kHandshake, std::as_bytes(std::span(kKeyUpdateMessage)));
      sending_.next_key();
    }
    const size_t size = std::min(kMaxContent, plain.size() - taken);
    seal_record(kData, plain.subspan(taken, size));
    taken += size;
  }
  return taken;
}

void TlsRecords::seal_record(uint8_t type, ConstBytes content) {
  const size_t length = content.size() + 1 + kTag;
  const Bytes record(&output_[output_end_], kHeader + length);
  const std::array<uint8_t, kHeader> header{kData, 3, 3, static_cast<uint8_t>(length >> 8),
                                            static_cast<uint8_t>(length)};
  std::memcpy(record.data(), header.data(), kHeader);
  sending_.begin(record.first(kHeader));
  sending_.apply(content, &record[kHeader]);
  sending_.apply(std::as_bytes(std::span(&type, 1)), &record[kHeader + content.size()]);
  sending_.finish(record.last(kTag));
  output_end_ += record.size();
}

ConstBytes TlsRecords::take_output() { return {output_.get(), std::exchange(output_end_, 0)}; }

Bytes TlsRecords::input_room() {
  std::memmove(input_.get(), input_.get() + input_begin_, input_end_ - input_begin_);
  input_end_ -= std::exchange(input_begin_, 0);
  return {input_.get() + input_end_, kBuffer - input_end_};
}

size_t TlsRecords::open(Bytes plain) {
  while (opened_.empty()) {
    if (input_end_ - input_begin_ < kHeader) return 0;
    const uint8_t* header = raw(&input_[input_begin_]);
    const size_t length = size_t{header[3]} << 8 | header[4];
    expect_of_peer(header[0] == kData && length > kTag && length <= kMaxBody,
                   "a record is malformed");
    if (input_end_ - input_begin_ < kHeader + length) return 0;
    const ConstBytes content = open_record(length, plain);
    if (!content.empty() && content.data() == plain.data()) return content.size();
    opened_ = content;
  }
  const size_t size = std::min(plain.size(), opened_.size());
  std::memcpy(plain.data(), opened_.data(), size);
  opened_ = opened_.subspan(size);
  return size;
}

ConstBytes TlsRecords::open_record(size_t length, Bytes plain) {
  const Bytes record(&input_[input_begin_], kHeader + length);
  input_begin_ += record.size();
  // The last byte is the type, unless it is a zero of padding.
  const Bytes sealed = record.subspan(kHeader, length - kTag - 1);
  Bytes content = sealed.size() <= plain.size() ? plain.first(sealed.size()) : sealed;
  std::byte type{};
  receiving_.begin(record.first(kHeader));
  receiving_.apply(sealed, content.data());
  receiving_.apply(record.subspan(kHeader + sealed.size(), 1), &type);
  receiving_.finish(record.last(kTag));
  for (; type == std::byte{0} && !content.empty(); content = content.first(content.size() - 1)) {
    type = content.back();
  }
  if (type == std::byte{kData}) return content;
  act_on(static_cast<uint8_t>(type), content);
  return {};
}

void TlsRecords::act_on(uint8_t type, ConstBytes content) {
  const uint8_t* bytes = raw(content.data());
  if (type == kAlert && content.size() == 2) {
    if (bytes[1] == SSL_AD_CLOSE_NOTIFY) throw Broken("connection closed");
    const bool uncertified =
        bytes[1] == SSL_AD_CERTIFICATE_REQUIRED;  // OpenSSL 3.0 has no words for it
    throw Untrusted(std::string("TLS: the peer's alert: ") +
                    (uncertified ? "certificate required" : SSL_alert_desc_string_long(bytes[1])));
  }
  expect_of_peer(type == kHandshake && !content.empty(), "a record has an unexpected type");
  if (bytes[0] == kTicket) return;  // Only a proxy sends tickets, and no session is ever resumed.
  expect_of_peer(content.size() == kKeyUpdateMessage.size() &&
                     std::memcmp(bytes, kKeyUpdateMessage.data(), 4) == 0 && bytes[4] <= 1,
                 "an unexpected handshake message");
  update_requested_ = update_requested_ || bytes[4] == 1;
  receiving_.next_key();
}

}  // namespace ctxmem
