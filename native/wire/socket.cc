#include "wire/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sched.h>
#include <sys/un.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstring>
#include <memory>
#include <system_error>

#include "base/fork.h"

namespace ctxmem {
namespace {

constexpr size_t kReadAhead = 512;
constexpr int kLoopbackBuffer = 256 * kKiB;

[[noreturn]] void throw_broken(int error) { throw Broken(std::generic_category().message(error)); }

void set_option(int fd, int level, int name, int value) {
  setsockopt(fd, level, name, &value, sizeof value);
}

const sockaddr* raw(const Address& address) {
  return reinterpret_cast<const sockaddr*>(&address.storage);
}

Fd open_socket(const Address& address) {
  return Fd(socket(address.family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

// Within one host a small send buffer is faster, since bytes that wait in a large one leave the
// CPU's cache, and there is no link to keep full.
void fit_buffer(const Socket& socket, const Address& peer) {
  if (peer.family() != AF_UNIX && peer.ip() == socket.local_address().ip()) {
    set_option(socket.fd(), SOL_SOCKET, SO_SNDBUF, kLoopbackBuffer);
  }
}

// What is left to move of a list of ranges.
class Vectors {
 public:
  Vectors(ConstBytes head, std::span<const Bytes> rest) {
    list_.reserve(rest.size() + 1);
    add(head);
    for (const Bytes range : rest) add(range);
  }

  bool empty() const { return first_ == list_.size(); }
  std::span<iovec> next() {
    return std::span(list_).subspan(first_, std::min<size_t>(IOV_MAX, list_.size() - first_));
  }
  void advance(size_t moved) {
    while (moved > 0 && moved >= list_[first_].iov_len) moved -= list_[first_++].iov_len;
    if (moved == 0) return;
    list_[first_].iov_base = static_cast<std::byte*>(list_[first_].iov_base) + moved;
    list_[first_].iov_len -= moved;
  }

 private:
  void add(ConstBytes range) {
    if (range.empty()) return;
    if (!list_.empty() &&
        address_of(list_.back().iov_base) + list_.back().iov_len == address_of(range.data())) {
      list_.back().iov_len += range.size();
    } else {
      list_.push_back({const_cast<std::byte*>(range.data()), range.size()});
    }
  }

  std::vector<iovec> list_;
  size_t first_ = 0;
};

struct alignas(cmsghdr) DescriptorSpace {
  std::array<char, CMSG_SPACE(sizeof(int))> bytes{};
};

}  // namespace

std::vector<Address> Address::resolve(const std::string& host, uint16_t port) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    throw Broken(gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  std::vector<Address> addresses;
  for (; found != nullptr; found = found->ai_next) {
    Address& address = addresses.emplace_back();
    address.length = found->ai_addrlen;
    std::memcpy(&address.storage, found->ai_addr, found->ai_addrlen);
  }
  return addresses;
}

Address Address::local(const std::string& name) {
  Address address;
  auto& local = reinterpret_cast<sockaddr_un&>(address.storage);
  local.sun_family = AF_UNIX;
  const size_t length = name.copy(&local.sun_path[1], sizeof local.sun_path - 1);
  address.length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  return address;
}

uint16_t Address::port() const {
  return ntohs(family() == AF_INET ? reinterpret_cast<const sockaddr_in&>(storage).sin_port
                                   : reinterpret_cast<const sockaddr_in6&>(storage).sin6_port);
}

std::array<uint8_t, 16> Address::ip() const {
  std::array<uint8_t, 16> ip{};
  if (family() == AF_INET) {
    ip[10] = ip[11] = 0xff;
    std::memcpy(&ip[12], &reinterpret_cast<const sockaddr_in&>(storage).sin_addr, 4);
  } else if (family() == AF_INET6) {
    std::memcpy(ip.data(), &reinterpret_cast<const sockaddr_in6&>(storage).sin6_addr, ip.size());
  }
  return ip;
}

Socket::Socket(Fd fd) : fd_(std::move(fd)), buffer_(kReadAhead) {
  close_in_children(fd_.get());
  // A Unix socket refuses the TCP options, and needs none.
  set_option(fd_.get(), IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(fd_.get(), SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(fd_.get(), IPPROTO_TCP, TCP_KEEPIDLE, 30);
  set_option(fd_.get(), IPPROTO_TCP, TCP_KEEPINTVL, 10);
  set_option(fd_.get(), IPPROTO_TCP, TCP_KEEPCNT, 3);
}

Socket::~Socket() {
  if (fd_) stop_tracking(fd_.get());
}

Socket Socket::connect(const Address& address, const Timeouts& timeouts) {
  Fd fd = open_socket(address);
  if (!fd) throw_broken(errno);
  Socket socket(std::move(fd));
  socket.timeouts = timeouts;
  if (::connect(socket.fd(), raw(address), address.length) == 0) return socket;
  if (errno == EAGAIN && address.family() == AF_UNIX) throw NodeFull("the node's backlog is full");
  if (errno != EINPROGRESS) throw_broken(errno);
  socket.wait(POLLOUT);
  int error = 0;
  socklen_t length = sizeof error;
  getsockopt(socket.fd(), SOL_SOCKET, SO_ERROR, &error, &length);
  if (error != 0) throw_broken(error);
  fit_buffer(socket, address);
  return socket;
}

Socket Socket::listen(const Address& address) {
  Fd fd = open_socket(address);
  if (!fd) throw_errno("socket");
  set_option(fd.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  if (bind(fd.get(), raw(address), address.length) != 0) throw_errno("bind");
  if (::listen(fd.get(), SOMAXCONN) != 0) throw_errno("listen");
  return Socket(std::move(fd));
}

std::optional<Socket> Socket::accept() const {
  Address peer;
  peer.length = sizeof peer.storage;
  Fd accepted(accept4(fd(), reinterpret_cast<sockaddr*>(&peer.storage), &peer.length,
                      SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (accepted) {
    Socket socket(std::move(accepted));
    fit_buffer(socket, peer);
    return socket;
  }
  if (errno == EMFILE || errno == ENFILE || errno == ENOMEM) throw_errno("accept");
  return std::nullopt;
}

void Socket::wait(short events, int other) const {
  const auto stall = Steady::now() + timeouts.timeout;
  std::array<pollfd, 2> watched{{{fd(), events, 0}, {other, POLLIN, 0}}};
  for (;;) {
    const auto left = std::chrono::ceil<Millis>(std::min(stall, timeouts.deadline) - Steady::now());
    const auto millis = static_cast<int>(std::clamp<int64_t>(left.count(), 0, INT_MAX));
    const int ready = poll(watched.data(), watched.size(), millis);
    if (ready > 0 && other >= 0 && watched[0].revents != 0) throw Broken("connection closed");
    if (ready > 0) return;
    if (ready < 0 && errno != EINTR) throw_broken(errno);
    if (ready < 0) continue;
    if (timeouts.deadline < stall) throw OutOfTime();
    throw Stalled("no progress for " + std::to_string(timeouts.timeout.count()) + " ms");
  }
}

void Socket::wait_beside(int other) const { wait(POLLRDHUP, other); }

bool Socket::peer_speaks_tls() {
  constexpr char kAlert = 21;
  constexpr char kHandshake = 22;
  wait(POLLIN);
  char first = 0;
  // If the peer has left, the handshake says so.
  return recv(fd(), &first, 1, MSG_PEEK) != 1 || first == kAlert || first == kHandshake;
}

bool Socket::start_tls(const TlsContext& context, const std::string& host) {
  TlsHandshake handshake(context, fd(), host);
  const auto step = [&](bool may_read) {
    try {
      const bool over = handshake.step(may_read);
      send_plain(std::exchange(handshake.output, {}), {}, -1);
      return over;
    } catch (const Untrusted&) {
      ::send(fd(), handshake.output.data(), handshake.output.size(), MSG_NOSIGNAL);  // an alert
      throw;
    }
  };
  step(false);  // a client speaks first
  if (!peer_speaks_tls()) return false;
  while (!step(true)) wait(POLLIN);
  tls_ = std::make_unique<TlsRecords>(handshake.keys());
  return true;
}

void Socket::send(ConstBytes head, std::span<const Bytes> payload, int descriptor) {
  if (!tls_) return send_plain(head, payload, descriptor);
  for (Vectors left(head, payload); !left.empty();) {
    const iovec front = left.next().front();
    const size_t taken = tls_->seal({static_cast<const std::byte*>(front.iov_base), front.iov_len});
    left.advance(taken);
    if (left.empty() || taken < front.iov_len) send_plain(tls_->take_output(), {}, -1);
  }
}

void Socket::send_plain(ConstBytes head, std::span<const Bytes> payload, int descriptor) {
  for (Vectors left(head, payload); !left.empty();) {
    msghdr message{};
    message.msg_iov = left.next().data();
    message.msg_iovlen = left.next().size();
    DescriptorSpace space;
    if (descriptor >= 0) {
      message.msg_control = space.bytes.data();
      message.msg_controllen = space.bytes.size();
      cmsghdr* header = CMSG_FIRSTHDR(&message);
      header->cmsg_level = SOL_SOCKET;
      header->cmsg_type = SCM_RIGHTS;
      header->cmsg_len = CMSG_LEN(sizeof descriptor);
      std::memcpy(CMSG_DATA(header), &descriptor, sizeof descriptor);
    }
    const ssize_t sent = sendmsg(fd(), &message, MSG_NOSIGNAL);
    if (sent >= 0) {
      left.advance(static_cast<size_t>(sent));
      descriptor = -1;
    } else if (errno == EAGAIN) {
      wait(POLLOUT);
    } else if (errno != EINTR) {
      throw_broken(errno);
    }
  }
}

// Returns 0 if nothing has arrived.
size_t Socket::try_receive(std::span<iovec> targets) {
  if (!tls_) return try_receive_plain(targets);
  for (;;) {
    const size_t size =
        tls_->open({static_cast<std::byte*>(targets[0].iov_base), targets[0].iov_len});
    if (size > 0) return size;
    const Bytes room = tls_->input_room();
    iovec all{room.data(), room.size()};
    const size_t received = try_receive_plain({&all, 1});
    if (received == 0) return 0;
    tls_->add_input(received);
  }
}

size_t Socket::try_receive_plain(std::span<iovec> targets) {
  DescriptorSpace space;
  msghdr message{};
  message.msg_iov = targets.data();
  message.msg_iovlen = targets.size();
  message.msg_control = space.bytes.data();
  message.msg_controllen = CMSG_LEN(sizeof(int));  // the kernel closes any beyond the first
  const ssize_t received = recvmsg(fd(), &message, MSG_CMSG_CLOEXEC);
  if (received == 0) throw Broken("connection closed");
  if (received < 0 && errno == ECONNRESET && awaits_answer_) {
    throw Refusal(Refusal::kEvicted, "the connection was reset before the node answered");
  }
  if (received < 0 && errno != EAGAIN && errno != EINTR) throw_broken(errno);
  if (received < 0) return 0;
  awaits_answer_ = false;
  const cmsghdr* header = CMSG_FIRSTHDR(&message);
  if (header != nullptr && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS &&
      header->cmsg_len == CMSG_LEN(sizeof(int))) {
    int descriptor = -1;
    std::memcpy(&descriptor, CMSG_DATA(header), sizeof descriptor);
    descriptor_ = Fd(descriptor);
  }
  return static_cast<size_t>(received);
}

void Socket::receive(std::span<const Bytes> targets) {
  for (Vectors left({}, targets); !left.empty();) {
    const iovec front = left.next().front();
    if (buffered_from_ < buffered_to_) {
      const size_t size = std::min(front.iov_len, buffered_to_ - buffered_from_);
      std::memcpy(front.iov_base, &buffer_[buffered_from_], size);
      buffered_from_ += size;
      left.advance(size);
    } else if (left.next().size() == 1 && front.iov_len < kReadAhead) {
      iovec ahead{buffer_.data(), buffer_.size()};
      buffered_from_ = buffered_to_ = 0;
      while ((buffered_to_ = try_receive({&ahead, 1})) == 0) wait(POLLIN);
    } else if (const size_t received = try_receive(left.next())) {
      left.advance(received);
    } else {
      wait(POLLIN);
    }
  }
}

bool Socket::readable() const {
  pollfd watched{fd(), POLLIN, 0};
  return has_buffered() || poll(&watched, 1, 0) > 0;
}

bool Socket::spin_for_input(std::chrono::microseconds longest) {
  const auto until = Steady::now() + longest;
  while (!readable()) {
    if (Steady::now() > until) return false;
    sched_yield();
  }
  return true;
}

void Socket::wait_for_hang_up() const {
  shutdown(fd(), SHUT_WR);
  pollfd watched{fd(), POLLRDHUP, 0};
  while (poll(&watched, 1, -1) <= 0) continue;
}

void Socket::interrupt() const { shutdown(fd(), SHUT_RDWR); }

Address Socket::local_address() const {
  Address address;
  address.length = sizeof address.storage;
  getsockname(fd(), reinterpret_cast<sockaddr*>(&address.storage), &address.length);
  return address;
}

Address Socket::peer_address() const {
  Address address;
  address.length = sizeof address.storage;
  getpeername(fd(), reinterpret_cast<sockaddr*>(&address.storage), &address.length);
  return address;
}

}  // namespace ctxmem
