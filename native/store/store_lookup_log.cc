// What the Store tells each tenant's LookupLog, and reads from it.
#include "store/store.h"

namespace ctxmem {
namespace {

// How far back a failed get looks for the lookup that led to it.
constexpr size_t kRecentTurns = 64;

}  // namespace

void Store::note_turn(std::string_view space, Keys keys, std::span<const LookupOutcome> outcomes) {
  if (!logs_lookups_ || keys.empty()) return;
  const size_t found = leading_hits(outcomes);
  account_of(space).lookup_log.note_lookup({.time_ms = clock_(),
                                            .stamp = catalog_.ghosts.stamp_of(space),
                                            .end = LookupLog::mark_of(keys.back()),
                                            .last_found = keys[std::max<size_t>(found, 1) - 1],
                                            .asked = static_cast<uint32_t>(keys.size()),
                                            .found = static_cast<uint32_t>(found),
                                            .next = outcomes[std::min(found, keys.size() - 1)]});
}

void Store::note_failed_read(std::string_view space, Keys keys, std::span<const Status> statuses) {
  const size_t failed = statuses.size() - std::ranges::count(statuses, Status::kOk);
  if (failed == 0) return;
  const size_t late = std::ranges::count(statuses, Status::kBusy);
  const uint64_t stamp = catalog_.ghosts.stamp_of(space);
  const Key& deepest = keys[statuses.size() - 1];
  const auto leads_to = [&](const LookupLog::Turn& turn) {
    if (turn.last_found == deepest) return true;
    EntryId id = find_all(space, {&turn.last_found, 1})[0];
    for (uint32_t left = turn.found; left > 0 && id != kNoEntry; --left) {
      if (catalog_.index[id].key == deepest) return true;
      id = catalog_.index[id].parent;
    }
    return false;
  };
  std::deque<LookupLog::Turn>& turns = account_of(space).lookup_log.turns();
  for (size_t back = 1; back <= std::min(kRecentTurns, turns.size()); ++back) {
    LookupLog::Turn& turn = turns[turns.size() - back];
    if (turn.stamp != stamp || turn.found == 0 || !leads_to(turn)) continue;
    // A client asks again for what was late, so the counts do not add up.
    turn.late = std::max(turn.late, static_cast<uint32_t>(late));
    turn.lost = std::max(turn.lost, static_cast<uint32_t>(failed - late));
    return;
  }
}

std::vector<std::pair<std::string, LookupLog::Turn>> Store::turns(std::string_view tenant,
                                                                  const std::string& session,
                                                                  std::vector<uint64_t> ends) {
  std::ranges::sort(ends);
  const Lock lock(mutex_);
  const TenantId id = catalog_.tenants.named(tenant);
  const uint64_t wanted = SessionName{id, session}.hash();
  std::unordered_map<uint64_t, std::string> spaces;
  for (const auto& [space, interest] : catalog_.tenants[id].interests) {
    spaces[catalog_.ghosts.stamp_of(space)] = space;
  }
  std::vector<std::pair<std::string, LookupLog::Turn>> found;
  for (const LookupLog::Turn& turn : catalog_.tenants[id].lookup_log.turns()) {
    const bool own = !session.empty() && turn.session == wanted;
    if ((own || std::ranges::binary_search(ends, turn.end)) && spaces.contains(turn.stamp)) {
      found.emplace_back(spaces[turn.stamp], turn);
    }
  }
  return found;
}

}  // namespace ctxmem
