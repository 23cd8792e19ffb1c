#pragma once

#include <map>
#include <unordered_set>

#include "store/catalog.h"

namespace ctxmem {

// Sessions that are pinned: their blocks and those blocks' ancestors neither go nor expire until
// a set time. Not thread-safe.
class Holds {
 public:
  static constexpr size_t kMaxSessions = 65536;

  // A block is charged to the quota once for each session that holds it.
  Holds(Catalog& catalog, uint64_t quota) : catalog_(catalog), quota_(quota) {}

  // Replaces the session's hold. False, with nothing changed, if the quota does not allow it.
  bool set(const std::string& session, std::span<const EntryId> blocks, uint64_t until_ms);
  // A new block joins its session's hold, if there is one and the quota allows.
  void extend(const std::string& session, EntryId id);
  void end(const std::string& session);
  void end_expired(uint64_t now_ms);
  // Frees the blocks that were dropped while held.
  void remove_dropped();

  uint64_t bytes() const { return bytes_; }
  uint64_t pins() const { return pins_; }
  uint64_t sessions() const { return holds_.size(); }

 private:
  struct Hold {
    uint64_t until_ms = 0;
    uint64_t bytes = 0;
    std::unordered_set<EntryId> blocks;
  };

  void add(Hold& hold, EntryId id);
  void remove(Hold& hold, EntryId id);
  void end(std::map<std::string, Hold>::iterator hold);

  Catalog& catalog_;
  uint64_t quota_;
  uint64_t bytes_ = 0;
  uint64_t pins_ = 0;
  uint64_t drops_seen_ = 0;
  std::map<std::string, Hold> holds_;
  std::set<std::pair<uint64_t, std::string>> by_expiry_;
  std::unordered_map<EntryId, uint32_t> holders_;
};

}  // namespace ctxmem
