#include "wire/peer.h"

#include <dirent.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/stat.h>
#include <unistd.h>

#include <charconv>
#include <cstring>
#include <fstream>
#include <memory>

namespace ctxmem {
namespace {

using Directory = std::unique_ptr<DIR, int (*)(DIR*)>;

// The kernel's record of the socket at the other end, by sock_diag(7).
std::optional<inet_diag_msg> find_other_end(const Socket& socket) {
  const Address ours = socket.local_address();
  const Address theirs = socket.peer_address();
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request{};
  request.header = {sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, 0, 0};
  request.body.sdiag_family = AF_INET6;  // which also finds IPv4 sockets by their mapped addresses
  request.body.sdiag_protocol = IPPROTO_TCP;
  inet_diag_sockid& id = request.body.id;
  id.idiag_sport = htons(theirs.port());
  id.idiag_dport = htons(ours.port());
  std::memcpy(&id.idiag_src, theirs.ip().data(), sizeof id.idiag_src);
  std::memcpy(&id.idiag_dst, ours.ip().data(), sizeof id.idiag_dst);
  id.idiag_cookie[0] = id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;

  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } reply{};
  const Fd kernel(::socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  // Where there is no such connection, the kernel answers with a listener on that port, if any.
  const bool found = kernel && ::send(kernel.get(), &request, sizeof request, 0) > 0 &&
                     recv(kernel.get(), &reply, sizeof reply, MSG_DONTWAIT) == sizeof reply &&
                     reply.header.nlmsg_type == SOCK_DIAG_BY_FAMILY &&
                     reply.body.idiag_state == TCP_ESTABLISHED;
  return found ? std::optional(reply.body) : std::nullopt;
}

// Returns nothing if we may not look at that process's descriptors.
std::optional<bool> holds_socket(pid_t pid, uint32_t inode) {
  const Directory descriptors(opendir(("/proc/" + std::to_string(pid) + "/fd").c_str()), closedir);
  if (!descriptors) return std::nullopt;
  const std::string wanted = "socket:[" + std::to_string(inode) + "]";
  std::array<char, 32> target{};
  while (const dirent* entry = readdir(descriptors.get())) {
    const ssize_t size =
        readlinkat(dirfd(descriptors.get()), entry->d_name, target.data(), target.size());
    if (size < 0 && errno == EACCES) return std::nullopt;
    if (size > 0 && std::string_view(target.data(), size) == wanted) return true;
  }
  return false;
}

// /proc lists lower ids first, so a parent is mostly found before a forked child that has yet to
// close the descriptor.
pid_t find_holder(uid_t uid, uint32_t inode) {
  const Directory processes(opendir("/proc"), closedir);
  while (const dirent* entry = processes ? readdir(processes.get()) : nullptr) {
    const std::string_view name = entry->d_name;
    pid_t pid = 0;
    struct stat facts{};
    if (std::from_chars(name.begin(), name.end(), pid).ec == std::errc() &&
        fstatat(dirfd(processes.get()), entry->d_name, &facts, 0) == 0 && facts.st_uid == uid &&
        holds_socket(pid, inode) == true) {
      return pid;
    }
  }
  return 0;
}

// The id that the kernel reports for each user who has none in this user namespace.
uid_t overflow_uid() {
  uid_t uid = 0;
  return std::ifstream("/proc/sys/kernel/overflowuid") >> uid ? uid : 65534;
}

}  // namespace

bool is_own_user_or_root(uid_t uid) {
  static const uid_t kUnmapped = overflow_uid();
  return uid != kUnmapped && (uid == 0 || uid == geteuid());
}

PeerProcess unix_peer(const Socket& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (getsockopt(socket.fd(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) {
    throw_errno("SO_PEERCRED");
  }
  return {peer.uid, peer.pid};
}

std::optional<PeerProcess> tcp_peer(const Socket& socket) {
  const auto end = find_other_end(socket);
  if (!end) return std::nullopt;
  return PeerProcess{end->idiag_uid, find_holder(end->idiag_uid, end->idiag_inode)};
}

bool same_peer(const Socket& tcp, const Socket& local) {
  const auto end = find_other_end(tcp);
  const PeerProcess peer = unix_peer(local);
  return end && end->idiag_uid == peer.uid && holds_socket(peer.pid, end->idiag_inode) != false;
}

}  // namespace ctxmem
