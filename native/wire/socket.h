#pragma once

#include <sys/socket.h>

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "base/system.h"
#include "wire/errors.h"
#include "wire/tls.h"

namespace ctxmem {

struct Address {
  sockaddr_storage storage{};
  socklen_t length = 0;

  // Throws Broken if the name is unknown.
  static std::vector<Address> resolve(const std::string& host, uint16_t port);
  // What `attempt` returns for the first of the name's addresses at which it does not throw.
  template <typename Attempt>
  static auto try_each(const std::string& host, uint16_t port, Attempt attempt) {
    const std::vector<Address> addresses = resolve(host, port);
    for (size_t i = 0;; ++i) {
      try {
        return attempt(addresses[i]);
      } catch (const Broken&) {
        if (i + 1 == addresses.size()) throw;
      }
    }
  }
  // A Unix socket in the abstract namespace: it has no file, and goes with its process.
  static Address local(const std::string& name);

  int family() const { return storage.ss_family; }
  uint16_t port() const;
  // The address as IPv6, with IPv4 mapped into it. A RoCE GID has the same form.
  std::array<uint8_t, 16> ip() const;
};

// How long an operation may take.
struct Timeouts {
  Millis timeout{2000};  // without progress
  Steady::time_point deadline = Steady::time_point::max();
};

// A stream socket whose operations complete or throw Broken. One thread at a time.
class Socket {
 public:
  static Socket connect(const Address& address, const Timeouts& timeouts);
  static Socket listen(const Address& address);  // throws std::system_error
  std::optional<Socket> accept() const;

  Socket(Socket&& other) noexcept = default;
  Socket& operator=(Socket&&) = delete;
  ~Socket();

  // Makes the TLS handshake. Returns false, with the peer's bytes unread, if they are not TLS.
  bool start_tls(const TlsContext& context, const std::string& host = {});

  // Sends `head`, then `payload`, and with them a descriptor unless it is -1.
  void send(ConstBytes head, std::span<const Bytes> payload = {}, int descriptor = -1);
  void receive(std::span<const Bytes> targets);
  void receive(Bytes target) { receive(std::span(&target, 1)); }
  // The last descriptor that arrived, if any.
  Fd take_descriptor() { return std::move(descriptor_); }

  // Call this before sending a request. A reset before the answer's first byte is then thrown as an
  // eviction, since the reset can overtake the node's EVICTED error or replace a lost one.
  void expect_answer() { awaits_answer_ = true; }

  // Whether a read would return at once, with data or with the end of the stream.
  bool readable() const;
  bool has_buffered() const {
    return buffered_from_ < buffered_to_ || (tls_ && tls_->has_buffered());
  }
  // Polls for at most that long, which is faster than sleeping when the input is microseconds away.
  // Returns whether there is input.
  bool spin_for_input(std::chrono::microseconds longest);
  // A client polls for longer than a node does, since a reply is sure to come and may have to wait
  // for the node to wake, while a request may never come.
  static constexpr std::chrono::microseconds kForReply{250};
  static constexpr std::chrono::microseconds kForRequest{100};
  // Both poll only around transfers up to this size.
  static constexpr size_t kBriefBytes = 256 * kKiB;
  // Waits for `other` to become readable. Throws if this socket's peer hangs up first.
  void wait_beside(int other) const;
  // Says that we will send no more, and waits for however long the peer takes to close its end.
  void wait_for_hang_up() const;
  // Makes every operation fail, also one that another thread is in.
  void interrupt() const;

  Address local_address() const;
  Address peer_address() const;
  int fd() const { return fd_.get(); }

  Timeouts timeouts;

 private:
  explicit Socket(Fd fd);
  void wait(short events, int other = -1) const;
  void send_plain(ConstBytes head, std::span<const Bytes> payload, int descriptor);
  bool peer_speaks_tls();
  size_t try_receive_plain(std::span<iovec> targets);
  size_t try_receive(std::span<iovec> targets);

  Fd fd_;
  Fd descriptor_;
  std::unique_ptr<TlsRecords> tls_;
  // Read ahead, so that a small frame costs one system call.
  std::vector<std::byte> buffer_;
  size_t buffered_from_ = 0;
  size_t buffered_to_ = 0;
  bool awaits_answer_ = false;
};

}  // namespace ctxmem
