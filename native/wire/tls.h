// TLS 1.3 by OpenSSL, for a Socket to drive.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/bytes.h"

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
  TlsContext(Role role, const Files& files);

 private:
  friend class TlsSession;

  Role role_;
  std::unique_ptr<ssl_ctx_st, void (*)(ssl_ctx_st*)> context_;
};

// One connection. It reads from the descriptor without waiting, and leaves writing to its owner:
// a system call for each record would cost more than the cipher. Calls throw Broken.
class TlsSession {
 public:
  // A client checks the node's certificate against `host`.
  TlsSession(const TlsContext& context, int fd, const std::string& host);
  TlsSession(const TlsSession&) = delete;
  TlsSession& operator=(const TlsSession&) = delete;
  ~TlsSession() = default;

  // False until the peer's part has arrived.
  bool handshake();
  // While they are held, it behaves as if nothing had arrived.
  void hold_reads(bool held) { reads_held_ = held; }
  void seal(ConstBytes plain);
  // Returns 0 if no whole record has arrived.
  size_t open(Bytes plain);
  bool has_buffered() const;

  // Records that wait to be sent.
  std::vector<std::byte> output;

 private:
  bool succeeded(int result);

  int fd_;
  bool reads_held_ = false;
  int read_error_ = 0;
  uint64_t sealed_under_key_ = 0;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> ssl_;
};

}  // namespace ctxmem
