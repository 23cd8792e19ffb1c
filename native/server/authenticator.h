#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "base/mutex.h"
#include "wire/peer.h"

namespace ctxmem {

// What a token entitles its holder to.
struct Grant {
  enum class Role : uint8_t {
    kTenant,    // Reaches its own blocks.
    kNode,      // Reaches every tenant's blocks.
    kOperator,  // Reaches no blocks, and only learns the node's ports and peers.
  };

  Role role = Role::kTenant;
  std::string tenant;  // empty for the default one
  size_t max_connections = SIZE_MAX;
};

// Decides whose connection it is. It knows tokens only by their SHA-256. Thread-safe.
class Authenticator {
 public:
  // The holders of one token. The Unix socket has no TLS, and anyone on a client's host could take
  // its name, so no token goes there: the client shows a ticket, and the node shows the proof.
  struct Principal {
    Grant::Role role = Grant::Role::kTenant;
    std::string tenant;
    std::atomic<size_t> max_connections = SIZE_MAX;  // changes when the settings are reloaded
    std::string name;                                // starts each of its tickets
    std::string key;                                 // signs them, and never leaves the node
    std::string proof;
    std::atomic<bool> revoked = false;
  };

  // Until restrict_to() is called, anyone is taken as the default tenant.
  Authenticator();

  // Accepts only these tokens from now on, and revokes the principals of all others.
  void restrict_to(const std::map<std::string, Grant>& by_digest);

  // A client on another host would hand its ticket to whoever has the socket's name there. A ticket
  // is therefore good only for `process`, and one that is made without a process is worthless.
  static std::string ticket(const Principal& principal, const std::optional<PeerProcess>& process);
  // Stands for every process, in the tickets of a node that needs no token.
  static constexpr PeerProcess kAnyProcess{static_cast<uid_t>(-1), 0};
  bool open() const { return open_; }

  // Both throw Refusal.
  std::shared_ptr<const Principal> by_token(const std::string& token);
  std::shared_ptr<const Principal> by_ticket(const std::string& ticket, const PeerProcess& bearer);

 private:
  using Principals = std::map<std::string, std::shared_ptr<Principal>>;

  std::shared_ptr<Principal> add_principal(const Grant& grant) REQUIRES(mutex_);

  Mutex mutex_;
  std::atomic<bool> open_ = true;
  Principals by_token_ GUARDED_BY(mutex_);
  Principals by_name_ GUARDED_BY(mutex_);
};

}  // namespace ctxmem
