#pragma once

#include <poll.h>

#include "base/check.h"
#include "wire/socket.h"

namespace ctxmem {

// The process's Unix or TCP listener.
inline const Socket& loopback(bool local) {
  static const Socket by_name =
      Socket::listen(Address::local("fuzz-" + std::to_string(random_u64())));
  static const Socket by_port = Socket::listen(Address::resolve("127.0.0.1", 0).front());
  return local ? by_name : by_port;
}

// It never waits, and closes with a reset: ports in TIME_WAIT would run out.
inline Socket accept_next(bool local) {
  pollfd ready{loopback(local).fd(), POLLIN, 0};
  while (poll(&ready, 1, -1) != 1) {
  }
  Socket socket = loopback(local).accept().value();
  const linger reset{1, 0};
  check(setsockopt(socket.fd(), SOL_SOCKET, SO_LINGER, &reset, sizeof reset) == 0);
  socket.timeouts = {Millis(0)};
  return socket;
}

}  // namespace ctxmem
