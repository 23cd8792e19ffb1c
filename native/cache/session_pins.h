#pragma once

#include <map>
#include <unordered_set>

#include "cache/catalog.h"

namespace ctxmem {

// Two tenants may use one name.
struct SessionName {
  TenantId tenant;
  std::string name;

  auto operator<=>(const SessionName&) const = default;
  // 0 for no session.
  uint64_t hash() const { return name.empty() ? 0 : std::hash<std::string>{}(name) + tenant; }
};

// Sessions that are pinned: their blocks and those blocks' ancestors neither go nor expire until
// a set time. Not thread-safe.
class SessionPins {
 public:
  static constexpr size_t kMaxSessions = 65536;

  // Each tenant has its share of the quota, and of kMaxSessions. A block is charged once for each
  // session that holds it.
  SessionPins(Catalog& catalog, uint64_t quota) : catalog_(catalog), quota_(quota) {}

  // Replaces the session's pin. False, with nothing changed, if the quota does not allow it.
  bool set(const SessionName& session, std::span<const EntryId> blocks, uint64_t until_ms);
  // A new block joins its session's pin, if there is one and the quota allows.
  void extend(const SessionName& session, EntryId id);
  void end(const SessionName& session);
  void end_if(const auto& matches) {
    for (auto pin = by_session_.begin(); pin != by_session_.end();) {
      const auto here = pin++;
      if (matches(here->first)) end(here);
    }
  }
  void end_expired(uint64_t now_ms);
  // Frees the blocks that were dropped while held.
  void remove_dropped();

  uint64_t pins() const { return pins_; }
  uint64_t sessions() const { return by_session_.size(); }

 private:
  struct Pin {
    uint64_t until_ms = 0;
    uint64_t bytes = 0;
    std::unordered_set<EntryId> blocks;
  };

  bool allows(TenantId tenant, uint64_t bytes);
  void add(Pin& pin, EntryId id);
  void remove(Pin& pin, EntryId id);
  void end(std::map<SessionName, Pin>::iterator pin);

  Catalog& catalog_;
  uint64_t quota_;
  uint64_t pins_ = 0;
  uint64_t drops_seen_ = 0;
  std::map<SessionName, Pin> by_session_;
  std::set<std::pair<uint64_t, SessionName>> by_expiry_;
  std::unordered_map<EntryId, uint32_t> holders_;
};

}  // namespace ctxmem
