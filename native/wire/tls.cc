#include "wire/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>
#include <system_error>

#include "wire/errors.h"

namespace ctxmem {
namespace {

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

TlsContext::TlsContext(Role role, const Files& files, std::string server_name)
    : role_(role),
      server_name_(std::move(server_name)),
      context_(SSL_CTX_new(TLS_method()), SSL_CTX_free) {
  SSL_CTX* context = context_.get();
  if (context == nullptr) throw std::runtime_error("cannot start TLS: " + take_error());
  SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
  SSL_CTX_set_ciphersuites(context, kSuites);
  // A session ticket would use the first record number, which TlsRecords expects to have.
  SSL_CTX_set_num_tickets(context, 0);
  // The key log callback is OpenSSL's only way to reveal the traffic secrets. Nothing is logged.
  SSL_CTX_set_keylog_callback(context, TlsHandshake::note_secret);
  // Without this, a key with a passphrase would prompt on the terminal.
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

TlsHandshake::TlsHandshake(const TlsContext& context, int fd, const std::string& host)
    : fd_(fd), ssl_(SSL_new(context.context_.get()), SSL_free) {
  static BIO_METHOD* const kMethod = [] {
    BIO_METHOD* method = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "ctxmem");
    BIO_meth_set_write(method, [](BIO* bio, const char* data, int size) {
      auto& output = static_cast<TlsHandshake*>(BIO_get_data(bio))->output;
      const auto* bytes = reinterpret_cast<const std::byte*>(data);
      output.insert(output.end(), bytes, bytes + size);
      return size;
    });
    BIO_meth_set_read(method, [](BIO* bio, char* data, int size) {
      auto* self = static_cast<TlsHandshake*>(BIO_get_data(bio));
      const bool held = !self->may_read_;
      const int received = held ? -1 : static_cast<int>(recv(self->fd_, data, size, 0));
      BIO_clear_retry_flags(bio);
      if (received < 0 && (held || errno == EAGAIN || errno == EINTR)) {
        BIO_set_retry_read(bio);
      } else if (received <= 0) {
        self->read_error_ = received < 0 ? errno : ENOTCONN;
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
  SSL_set_app_data(ssl_.get(), this);
  BIO_set_data(bio, this);
  BIO_set_init(bio, 1);
  SSL_set_bio(ssl_.get(), bio, bio);

  if (context.role_ == TlsContext::Role::kNode) {
    SSL_set_accept_state(ssl_.get());
    return;
  }
  SSL_set_connect_state(ssl_.get());
  SSL_set_hostflags(ssl_.get(), X509_CHECK_FLAG_NEVER_CHECK_SUBJECT);
  // This call takes an IP address too. An empty name would switch the check off.
  const std::string& name = context.server_name_.empty() ? host : context.server_name_;
  if (name.empty() || SSL_set1_host(ssl_.get(), name.c_str()) != 1) {
    throw Broken("TLS: cannot check a certificate for '" + name + "'");
  }
}

TlsHandshake::~TlsHandshake() {
  for (auto* secret : {&keys_.sending, &keys_.receiving}) {
    OPENSSL_cleanse(secret->data(), secret->size());
  }
}

// The line is a label, the client's random and a secret, with spaces between.
void TlsHandshake::note_secret(const SSL* ssl, const char* line) {
  const std::string_view text = line;
  const bool clients = text.starts_with("CLIENT_TRAFFIC_SECRET_0 ");
  if (!clients && !text.starts_with("SERVER_TRAFFIC_SECRET_0 ")) return;
  TlsKeys& keys = static_cast<TlsHandshake*>(SSL_get_app_data(ssl))->keys_;
  auto& secret = clients == (SSL_is_server(ssl) == 0) ? keys.sending : keys.receiving;
  const char* hex = line + text.rfind(' ') + 1;
  secret.resize(std::strlen(hex) / 2);
  if (OPENSSL_hexstr2buf_ex(secret.data(), secret.size(), nullptr, hex, '\0') != 1) {
    secret.clear();
  }
}

bool TlsHandshake::step(bool may_read) {
  may_read_ = may_read;
  ERR_clear_error();
  if (const int result = SSL_do_handshake(ssl_.get()); result != 1) {
    if (SSL_get_error(ssl_.get(), result) != SSL_ERROR_WANT_READ) fail();
    return false;
  }
  const SSL_CIPHER* suite = SSL_get_current_cipher(ssl_.get());
  keys_.cipher = OBJ_nid2sn(SSL_CIPHER_get_cipher_nid(suite));
  keys_.digest = EVP_MD_get0_name(SSL_CIPHER_get_handshake_digest(suite));
  return true;
}

void TlsHandshake::fail() {
  std::string reason = take_error();
  if (read_error_ == ENOTCONN) throw Broken("connection closed");
  if (read_error_ != 0) throw Broken(std::generic_category().message(read_error_));
  if (const long verdict = SSL_get_verify_result(ssl_.get()); verdict != X509_V_OK) {
    reason.append(" (").append(X509_verify_cert_error_string(verdict)).append(")");
  }
  throw Untrusted("TLS: " + reason);
}

}  // namespace ctxmem
