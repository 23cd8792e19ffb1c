#pragma once

#include <map>
#include <unordered_set>

#include "base/hash.h"
#include "base/system.h"
#include "cache/catalog.h"

namespace ctxmem {

// Two tenants may use one name.
struct SessionName {
  TenantId tenant;
  std::string name;

  auto operator<=>(const SessionName&) const = default;
  // 0 for no session. The seed keeps a tenant from choosing a name that has another's hash.
  uint64_t hash() const {
    static const uint64_t kSeed = random_u64();
    return name.empty() ? 0 : hash_text(name, fold_multiply(kSeed + tenant, kGoldenRatio)) | 1;
  }
};

// Sessions that are pinned: their blocks and those blocks' ancestors neither go nor expire until
// a set time.
class SessionPins {
 public:
  static constexpr size_t kMaxSessions = 65536;

  // Each tenant has its share of the quota, and of kMaxSessions. A block is charged once for each
  // session that holds it.
  SessionPins(Catalog& catalog, uint64_t quota) : catalog_(catalog), quota_(quota) {}

  // Replaces the session's pin. False, with nothing changed, if the quota does not allow it.
  bool set(const SessionName& session, std::span<const EntryId> blocks,
           uint64_t until_ms) WRITES_INDEX;
  // A new block joins its session's pin, if there is one and the quota allows.
  void extend(const SessionName& session, EntryId id) WRITES_INDEX;
  void end(const SessionName& session) WRITES_INDEX;

  // These three yield the lock as they go.
  // Ends the pins of that tenant, or of all, on that session, or on all.
  void end_matching(WriteLock& lock, std::optional<TenantId> tenant,
                    const std::optional<std::string>& session) WRITES_INDEX;
  void end_expired(WriteLock& lock, uint64_t now_ms) WRITES_INDEX;
  // Frees the blocks that were dropped while held.
  void remove_dropped(WriteLock& lock) WRITES_INDEX;

  uint64_t pins() const USES_POLICY { return pins_; }
  uint64_t sessions() const USES_POLICY { return by_session_.size(); }

 private:
  struct Pin {
    uint64_t until_ms = 0;
    uint64_t bytes = 0;
    std::unordered_set<EntryId> blocks;
  };

  bool allows(TenantId tenant, uint64_t bytes) USES_POLICY;
  void add(Pin& pin, EntryId id) WRITES_INDEX;
  void remove(Pin& pin, EntryId id) WRITES_INDEX;
  void end(std::map<SessionName, Pin>::iterator pin) WRITES_INDEX;
  // Calls visit(pin) on each session's pin, and yields the lock after each for which it is true.
  template <typename Visit>
  void for_each(WriteLock& lock, Visit visit) WRITES_INDEX;

  Catalog& catalog_;
  uint64_t quota_;
  uint64_t pins_ = 0;
  uint64_t drops_seen_ = 0;
  std::map<SessionName, Pin> by_session_;
  std::set<std::pair<uint64_t, SessionName>> by_expiry_;
  std::unordered_map<EntryId, uint32_t> holders_;
};

}  // namespace ctxmem
