// TLS 1.3 handshakes by OpenSSL, for a Socket to drive.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "wire/tls_records.h"

struct ssl_ctx_st;
struct ssl_st;

namespace ctxmem {

// Certificates and rules for one end. Thread-safe.
class TlsContext {
 public:
  enum class Role : uint8_t { kClient, kNode };

  // PEM files. With a `ca`, a node demands certificates of clients; without, a client trusts the
  // system's authorities.
  struct Files {
    std::string ca;
    std::string cert;
    std::string key;
  };

  // Throws std::runtime_error, which names the file at fault.
  // A client with a `server_name` expects that in every node's certificate, and not the node's
  // host.
  TlsContext(Role role, const Files& files, std::string server_name = {});

 private:
  friend class TlsHandshake;

  Role role_;
  std::string server_name_;
  std::unique_ptr<ssl_ctx_st, void (*)(ssl_ctx_st*)> context_;
};

// One handshake. It reads from the descriptor without waiting, and never past the handshake's last
// record. Its owner sends the output. Calls throw Broken.
class TlsHandshake {
 public:
  // A client checks the node's certificate against `host`.
  TlsHandshake(const TlsContext& context, int fd, const std::string& host);
  TlsHandshake(const TlsHandshake&) = delete;
  TlsHandshake& operator=(const TlsHandshake&) = delete;
  ~TlsHandshake();

  // Returns true once the handshake is over. Unless `may_read`, it behaves as if nothing had
  // arrived.
  bool step(bool may_read);
  const TlsKeys& keys() const { return keys_; }

  // Records that wait to be sent.
  std::vector<std::byte> output;

 private:
  friend class TlsContext;
  static void note_secret(const ssl_st* ssl, const char* line);
  [[noreturn]] void fail();

  int fd_;
  bool may_read_ = false;
  int read_error_ = 0;
  TlsKeys keys_;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> ssl_;
};

}  // namespace ctxmem
