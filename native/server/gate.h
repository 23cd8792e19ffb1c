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
  size_t max_lanes = SIZE_MAX;
};

// Says who may open a lane. It knows tokens only by their SHA-256. Thread-safe.
class Gate {
 public:
  // One token's standing. The Unix socket has no TLS, and anyone on a client's host could pose
  // as it, so no token goes there: the client shows a ticket, and the node the proof.
  struct Holder {
    Grant grant;
    std::string name;  // starts each of its tickets
    std::string key;   // signs them, and never leaves the node
    std::string proof;
    std::atomic<bool> revoked = false;
  };

  // Held for as long as the lane is open.
  struct Pass {
    std::shared_ptr<const Holder> holder;
    std::shared_ptr<const void> seat;
  };

  // At first anyone is admitted, as the default tenant.
  Gate();

  // From now on, only these. Passes of other tokens are revoked.
  void restrict_to(const std::map<std::string, Grant>& by_digest);

  // A client on another host would hand its ticket to whoever has the socket's name there. So a
  // ticket is good only for `process`, and with none, for nobody.
  static std::string ticket(const Holder& holder, const std::optional<PeerProcess>& process);
  // For a node that admits anyone in any case.
  static constexpr PeerProcess kAnyProcess{static_cast<uid_t>(-1), 0};
  bool open() const { return open_; }

  // Both throw Refusal.
  Pass admit(const std::string& token);
  Pass admit_by_ticket(const std::string& ticket, const PeerProcess& bearer);

 private:
  using Holders = std::map<std::string, std::shared_ptr<Holder>>;

  std::shared_ptr<Holder> enrol(const Grant& grant);
  Pass seat(const std::shared_ptr<Holder>& holder);

  std::mutex mutex_;
  std::atomic<bool> open_ = true;
  Holders by_token_;
  Holders by_name_;
  std::map<std::string, std::shared_ptr<const void>> seats_;  // a tenant's lanes share one
};

}  // namespace ctxmem
