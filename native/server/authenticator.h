#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "wire/peer.h"

namespace ctxmem {

// What a token entitles to.
struct Grant {
  enum class Role : uint8_t {
    kTenant,    // its own blocks
    kNode,      // every tenant's
    kOperator,  // none: it only learns the node's ports and peers
  };

  Role role = Role::kTenant;
  std::string tenant;  // empty for the default one
  size_t max_connections = SIZE_MAX;
};

// Says who may open a connection. It knows tokens only by their SHA-256. Thread-safe.
class Authenticator {
 public:
  // One token's standing. The Unix socket has no TLS, and anyone on a client's host could pose
  // as it, so no token goes there: the client shows a ticket, and the node the proof.
  struct Principal {
    Grant grant;
    std::string name;  // starts each of its tickets
    std::string key;   // signs them, and never leaves the node
    std::string proof;
    std::atomic<bool> revoked = false;
  };

  // Held for as long as the connection is open.
  struct Admission {
    std::shared_ptr<const Principal> principal;
    std::shared_ptr<const void> slot;
  };

  // At first anyone is admitted, as the default tenant.
  Authenticator();

  // From now on, only these. Admissions of other tokens are revoked.
  void restrict_to(const std::map<std::string, Grant>& by_digest);

  // A client on another host would hand its ticket to whoever has the socket's name there. So a
  // ticket is good only for `process`, and with none, for nobody.
  static std::string ticket(const Principal& principal, const std::optional<PeerProcess>& process);
  // For a node that admits anyone in any case.
  static constexpr PeerProcess kAnyProcess{static_cast<uid_t>(-1), 0};
  bool open() const { return open_; }

  // Both throw Refusal.
  Admission admit(const std::string& token);
  Admission admit_by_ticket(const std::string& ticket, const PeerProcess& bearer);

 private:
  using Principals = std::map<std::string, std::shared_ptr<Principal>>;

  std::shared_ptr<Principal> add_principal(const Grant& grant);
  Admission take_slot(const std::shared_ptr<Principal>& principal);

  std::mutex mutex_;
  std::atomic<bool> open_ = true;
  Principals by_token_;
  Principals by_name_;
  std::map<std::string, std::shared_ptr<const void>> slots_;  // a tenant's connections share one
};

}  // namespace ctxmem
