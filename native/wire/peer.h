// Which process of this host is at the other end of a socket, as the kernel knows it.
#pragma once

#include <sys/types.h>

#include <optional>

#include "wire/socket.h"

namespace ctxmem {

struct PeerProcess {
  uid_t uid = 0;
  pid_t pid = 0;  // 0 if we may not see it, as with another user's process or another container's
};

// The process at the other end of a connected Unix socket.
PeerProcess unix_peer(const Socket& socket);

// Whether that user is root or the one that this process runs as.
bool is_own_user_or_root(uid_t uid);

// The process at the other end of a TCP connection, or nothing if that end is not in this network
// namespace. The search through the descriptors of that user's processes takes milliseconds.
std::optional<PeerProcess> tcp_peer(const Socket& socket);

// Whether `local` leads to the process that `tcp` leads to, as far as we may see.
bool same_peer(const Socket& tcp, const Socket& local);

}  // namespace ctxmem
