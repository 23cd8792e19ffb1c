#include "wire/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <sys/socket.h>

#include <cerrno>
#include <system_error>

#include "wire/errors.h"

namespace ctxmem {
namespace {

constexpr size_t kReadBuffer = 128 * kKiB;
// RFC 8446 allows an AES-GCM key 2^24.5 full records, and OpenSSL does not count them.
constexpr uint64_t kBytesPerKey = 64 * kGiB;
constexpr const char* kSuites =
    "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256";

// Empties the thread's queue, which the interpreter's own use of OpenSSL may share.
std::string take_error() {
  const unsigned long error = ERR_peek_error();
  const char* reason = ERR_reason_error_string(error);
  ERR_clear_error();
  if (ERR_SYSTEM_ERROR(error)) return std::generic_category().message(ERR_GET_REASON(error));
  return reason != nullptr ? reason : "unknown error";
}

void require_file(int result, const std::string& what, const std::string& path) {
  if (result != 1)
    throw std::runtime_error("cannot use " + path + " as " + what + ": " + take_error());
}

}  // namespace

TlsContext::TlsContext(Role role, const Files& files)
    : role_(role), context_(SSL_CTX_new(TLS_method()), SSL_CTX_free) {
  SSL_CTX* context = context_.get();
  if (context == nullptr) throw std::runtime_error("cannot start TLS: " + take_error());
  SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
  SSL_CTX_set_ciphersuites(context, kSuites);
  // A ticket would make an idle lane readable, which is how a closed one is told.
  SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_read_ahead(context, 1);
  SSL_CTX_set_default_read_buffer_len(context, kReadBuffer);
  // Or a key with a passphrase would prompt on the terminal.
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return 0; });

  if (!files.cert.empty()) {
    require_file(SSL_CTX_use_certificate_chain_file(context, files.cert.c_str()),
                 "a PEM certificate", files.cert);
    require_file(SSL_CTX_use_PrivateKey_file(context, files.key.c_str(), SSL_FILETYPE_PEM),
                 "the certificate's key", files.key);
    require_file(SSL_CTX_check_private_key(context), "the certificate's key", files.key);
  }
  if (!files.ca.empty()) {
    require_file(SSL_CTX_load_verify_file(context, files.ca.c_str()), "a PEM authority", files.ca);
  } else if (role == Role::kClient) {
    SSL_CTX_set_default_verify_paths(context);
  }
  if (role == Role::kClient || !files.ca.empty()) {
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  }
}

TlsSession::TlsSession(const TlsContext& context, int fd, const std::string& host)
    : fd_(fd), ssl_(SSL_new(context.context_.get()), SSL_free) {
  static BIO_METHOD* const kMethod = [] {
    BIO_METHOD* method = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "ctxmem");
    BIO_meth_set_write(method, [](BIO* bio, const char* data, int size) {
      auto& output = static_cast<TlsSession*>(BIO_get_data(bio))->output;
      const auto* bytes = reinterpret_cast<const std::byte*>(data);
      output.insert(output.end(), bytes, bytes + size);
      return size;
    });
    BIO_meth_set_read(method, [](BIO* bio, char* data, int size) {
      auto* session = static_cast<TlsSession*>(BIO_get_data(bio));
      const bool held = session->reads_held_;
      const int received = held ? -1 : static_cast<int>(recv(session->fd_, data, size, 0));
      BIO_clear_retry_flags(bio);
      if (received < 0 && (held || errno == EAGAIN || errno == EINTR)) {
        BIO_set_retry_read(bio);
      } else if (received <= 0) {
        session->read_error_ = received < 0 ? errno : ENOTCONN;
      }
      return received;
    });
    BIO_meth_set_ctrl(method, [](BIO*, int command, long, void*) -> long {
      return command == BIO_CTRL_FLUSH ? 1 : 0;
    });
    return method;
  }();
  BIO* bio = ssl_ ? BIO_new(kMethod) : nullptr;
  if (bio == nullptr) throw Broken("TLS: " + take_error());
  BIO_set_data(bio, this);
  BIO_set_init(bio, 1);
  SSL_set_bio(ssl_.get(), bio, bio);

  if (context.role_ == TlsContext::Role::kNode) {
    SSL_set_accept_state(ssl_.get());
    return;
  }
  SSL_set_connect_state(ssl_.get());
  SSL_set_hostflags(ssl_.get(), X509_CHECK_FLAG_NEVER_CHECK_SUBJECT);
  // It takes an IP address too. An empty name would switch the check off.
  if (host.empty() || SSL_set1_host(ssl_.get(), host.c_str()) != 1) {
    throw Broken("TLS: cannot check a certificate for '" + host + "'");
  }
}

bool TlsSession::succeeded(int result) {
  if (result == 1) return true;
  if (SSL_want_read(ssl_.get()) && ERR_peek_error() == 0 && read_error_ == 0) return false;
  const std::string reason = take_error();
  if (read_error_ == ENOTCONN || (SSL_get_shutdown(ssl_.get()) != 0 && reason == "unknown error")) {
    throw Broken("connection closed");
  }
  if (read_error_ != 0) throw Broken(std::generic_category().message(read_error_));
  const long verdict = SSL_get_verify_result(ssl_.get());
  throw Untrusted("TLS: " + reason +
                  (verdict == X509_V_OK
                       ? ""
                       : std::string(" (") + X509_verify_cert_error_string(verdict) + ")"));
}

bool TlsSession::handshake() {
  ERR_clear_error();
  return succeeded(SSL_do_handshake(ssl_.get()));
}

void TlsSession::seal(ConstBytes plain) {
  if (sealed_under_key_ > kBytesPerKey) {
    SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED);
    sealed_under_key_ = 0;
  }
  sealed_under_key_ += plain.size();
  size_t written = 0;
  if (!succeeded(SSL_write_ex(ssl_.get(), plain.data(), plain.size(), &written))) {
    throw Broken("TLS: the peer has begun another handshake");
  }
}

size_t TlsSession::open(Bytes plain) {
  if (ERR_peek_error() != 0) ERR_clear_error();
  size_t read = 0;
  return succeeded(SSL_read_ex(ssl_.get(), plain.data(), plain.size(), &read)) ? read : 0;
}

bool TlsSession::has_buffered() const { return SSL_has_pending(ssl_.get()) == 1; }

}  // namespace ctxmem
