#include "flash/cipher.h"

#include <openssl/core_names.h>
#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/kdf.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "base/check.h"

#ifdef CTXMEM_HAS_IPSEC_MB
#include <intel-ipsec-mb.h>

// The library exports these, but declares only their twins for older CPUs. Its table of functions
// would link every algorithm that it has into this module.
extern "C" {
decltype(aes_gcm_pre_256_sse) aes_gcm_pre_256_vaes_avx512;
decltype(aes_gcm_enc_256_sse) aes_gcm_enc_256_vaes_avx512;
decltype(aes_gcm_dec_256_sse) aes_gcm_dec_256_vaes_avx512;
}
#endif

namespace ctxmem::flash {
namespace {

using Nonce = std::array<uint8_t, 12>;

Nonce nonce_of(uint64_t offset) {
  Nonce nonce{};
  std::memcpy(nonce.data(), &offset, sizeof offset);
  return nonce;
}

const uint8_t* octets(ConstBytes bytes) { return reinterpret_cast<const uint8_t*>(bytes.data()); }
uint8_t* writable_octets(Bytes bytes) { return reinterpret_cast<uint8_t*>(bytes.data()); }

void require_openssl(bool succeeded) {
  if (!succeeded) throw std::runtime_error("OpenSSL cannot run AES-256-GCM or HKDF");
}

Secret hkdf(SegmentKey key, std::string purpose) {
  static EVP_KDF* const kAlgorithm = EVP_KDF_fetch(nullptr, "HKDF", nullptr);
  const std::unique_ptr<EVP_KDF_CTX, decltype(&EVP_KDF_CTX_free)> context(
      EVP_KDF_CTX_new(kAlgorithm), EVP_KDF_CTX_free);
  std::string digest = "SHA256";
  const std::array parameters{
      OSSL_PARAM_construct_utf8_string(OSSL_KDF_PARAM_DIGEST, digest.data(), 0),
      OSSL_PARAM_construct_octet_string(OSSL_KDF_PARAM_KEY, key.master.data(), key.master.size()),
      OSSL_PARAM_construct_octet_string(OSSL_KDF_PARAM_SALT, key.salt.data(), key.salt.size()),
      OSSL_PARAM_construct_octet_string(OSSL_KDF_PARAM_INFO, purpose.data(), purpose.size()),
      OSSL_PARAM_construct_end()};
  Secret derived{};
  require_openssl(context && EVP_KDF_derive(context.get(), derived.data(), derived.size(),
                                            parameters.data()) == 1);
  return derived;
}

class OpenSslCipher final : public Cipher {
 public:
  OpenSslCipher(const Secret& key, bool encrypts) : encrypts_(encrypts) {
    static EVP_CIPHER* const kAlgorithm = EVP_CIPHER_fetch(nullptr, "AES-256-GCM", nullptr);
    require_openssl(context_ && EVP_CipherInit_ex2(context_.get(), kAlgorithm, key.data(), nullptr,
                                                   1, nullptr) == 1);
  }

  void seal(uint64_t offset, ConstBytes plain, ConstBytes associated, Bytes out) override {
    check(out.size() == plain.size() + kTagBytes);
    transform(offset, true, associated, plain, out);
    require_openssl(finish() && EVP_CIPHER_CTX_ctrl(context_.get(), EVP_CTRL_AEAD_GET_TAG,
                                                    kTagBytes, &out[plain.size()]) == 1);
  }

 private:
  bool verify(uint64_t offset, ConstBytes sealed, ConstBytes associated, Bytes out) override {
    transform(offset, false, associated, sealed.first(out.size()), out);
    std::array<std::byte, kTagBytes> tag{};
    std::ranges::copy(sealed.last(kTagBytes), tag.begin());
    require_openssl(
        EVP_CIPHER_CTX_ctrl(context_.get(), EVP_CTRL_AEAD_SET_TAG, kTagBytes, tag.data()) == 1);
    return finish();
  }

  void transform(uint64_t offset, bool sealing, ConstBytes associated, ConstBytes in, Bytes out) {
    require_openssl(EVP_CipherInit_ex2(context_.get(), nullptr, nullptr, nonce_of(offset).data(),
                                       sealing ? 1 : 0, nullptr) == 1);
    update(associated, nullptr);
    if (encrypts_) return update(in, writable_octets(out));
    std::ranges::copy(in, out.begin());
    update(out.first(in.size()), nullptr);
  }

  // Without `out`, the bytes are only authenticated.
  void update(ConstBytes in, uint8_t* out) {
    if (in.empty()) return;
    int written = 0;
    require_openssl(in.size() <= INT_MAX &&
                    EVP_CipherUpdate(context_.get(), out, &written, octets(in),
                                     static_cast<int>(in.size())) == 1);
  }

  bool finish() {
    std::array<uint8_t, kTagBytes> unused{};
    int written = 0;
    return EVP_CipherFinal_ex(context_.get(), unused.data(), &written) == 1;
  }

  std::unique_ptr<EVP_CIPHER_CTX, decltype(&EVP_CIPHER_CTX_free)> context_{EVP_CIPHER_CTX_new(),
                                                                           EVP_CIPHER_CTX_free};
  bool encrypts_;
};

#ifdef CTXMEM_HAS_IPSEC_MB
class IpsecMbCipher final : public Cipher {
 public:
  explicit IpsecMbCipher(const Secret& key) { aes_gcm_pre_256_vaes_avx512(key.data(), &key_); }

  void seal(uint64_t offset, ConstBytes plain, ConstBytes associated, Bytes out) override {
    check(out.size() == plain.size() + kTagBytes);
    aes_gcm_enc_256_vaes_avx512(&key_, &context_, writable_octets(out), octets(plain), plain.size(),
                                nonce_of(offset).data(), octets(associated), associated.size(),
                                writable_octets(out.last(kTagBytes)), kTagBytes);
  }

 private:
  // The library only computes the tag. It leaves the comparison to its caller.
  bool verify(uint64_t offset, ConstBytes sealed, ConstBytes associated, Bytes out) override {
    std::array<uint8_t, kTagBytes> tag{};
    const uint8_t* expected = octets(sealed.last(kTagBytes));
    tag[0] = ~expected[0];  // a call that rejects its arguments writes no tag
    aes_gcm_dec_256_vaes_avx512(&key_, &context_, writable_octets(out), octets(sealed), out.size(),
                                nonce_of(offset).data(), octets(associated), associated.size(),
                                tag.data(), kTagBytes);
    return CRYPTO_memcmp(tag.data(), expected, kTagBytes) == 0;
  }

  alignas(64) gcm_key_data key_{};
  gcm_context_data context_{};
};
#endif

}  // namespace

Cipher::Library Cipher::fastest() {
#ifdef CTXMEM_HAS_IPSEC_MB
  if (__builtin_cpu_supports("vaes") && __builtin_cpu_supports("vpclmulqdq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq")) {
    return Library::kIpsecMb;
  }
#endif
  return Library::kOpenSsl;
}

std::unique_ptr<Cipher> Cipher::derive(const SegmentKey& key, std::string_view purpose,
                                       [[maybe_unused]] Library library) {
  const Secret derived = hkdf(key, std::string(purpose));
#ifdef CTXMEM_HAS_IPSEC_MB
  if (library == Library::kIpsecMb && key.encrypts) return std::make_unique<IpsecMbCipher>(derived);
#endif
  return std::make_unique<OpenSslCipher>(derived, key.encrypts);
}

}  // namespace ctxmem::flash
