#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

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
  // as it, so no token goes there: the client shows the ticket, and the node the proof.
  struct Holder {
    Grant grant;
    std::string ticket;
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

  // Both throw Refusal.
  Pass admit(const std::string& token);
  Pass admit_by_ticket(const std::string& ticket);

 private:
  using Holders = std::map<std::string, std::shared_ptr<Holder>>;

  std::shared_ptr<Holder> enrol(const Grant& grant);
  Pass seat(const Holders& holders, const std::string& digest);

  std::mutex mutex_;
  bool open_ = true;
  Holders by_token_;
  Holders by_ticket_;
  std::map<std::string, std::shared_ptr<const void>> seats_;  // a tenant's lanes share one
};

}  // namespace ctxmem
