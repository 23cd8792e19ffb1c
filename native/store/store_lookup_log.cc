// What the Store tells each tenant's LookupLog, and reads from it.
#include "store/store.h"

namespace ctxmem {
namespace {

// How far back a failed get looks for the lookup that led to it.
constexpr size_t kRecentTurns = 64;

}  // namespace

void Store::log_lookup(LookupLog& log, std::string_view space, Keys keys,
                       std::span<const LookupOutcome> outcomes, size_t found, Query query) {
  const uint64_t now = core_.clock();
  log.note_interest(space, {keys.size(), found, now});
  if (!logs_lookups_ || keys.empty()) return;
  size_t first = 0;
  size_t prefix = leading_hits(outcomes);
  // Keys that this node has never had are taken to lie on others, as far as it has later ones.
  while (query == Query::kStriped) {
    const auto rest = outcomes.subspan(prefix);
    const size_t next =
        std::ranges::find_if(
            rest, [](LookupOutcome outcome) { return outcome != LookupOutcome::kNeverStored; }) -
        outcomes.begin();
    const size_t hits = leading_hits(outcomes.subspan(next));
    if (hits == 0) break;
    if (prefix == 0) first = next;
    prefix = next + hits;
  }
  log.note_lookup({.time_ms = now,
                   .stamp = catalog_.ghosts.stamp_of(space),
                   .end = mark_of(keys.back()),
                   .last_found = keys[std::max<size_t>(prefix, 1) - 1],
                   .asked = static_cast<uint32_t>(keys.size()),
                   .first = static_cast<uint32_t>(first),
                   .found = static_cast<uint32_t>(prefix),
                   .next = outcomes[std::min(prefix, keys.size() - 1)]});
}

// Whether `wanted` is `from` or one of its nearest ancestors.
bool Store::is_ancestor(std::string_view space, const Key& wanted, Key from, size_t most_steps) {
  ReadLock lock(core_.lock);
  for (EntryId id = catalog_.index.find(space, from); from != wanted; --most_steps) {
    id = catalog_.index[id].parent();
    if (id == kNoEntry || most_steps == 0) return false;
    from = catalog_.index[id].key;
    if (!lock.writer_waits()) continue;
    lock.yield();
    id = catalog_.index.find(space, from);
  }
  return true;
}

void Store::log_failed_read(LookupLog& log, std::string_view space, Keys keys,
                            std::span<const Status> statuses) {
  const auto failed =
      static_cast<uint32_t>(statuses.size() - std::ranges::count(statuses, Status::kOk));
  if (failed == 0) return;
  const auto late = static_cast<uint32_t>(std::ranges::count(statuses, Status::kBusy));
  const uint64_t stamp = catalog_.ghosts.stamp_of(space);
  const std::vector<LookupLog::Turn> turns = log.turns(kRecentTurns);
  for (auto turn = turns.rbegin(); turn != turns.rend(); ++turn) {
    if (turn->stamp == stamp && turn->found > 0 &&
        is_ancestor(space, keys[statuses.size() - 1], turn->last_found, turn->found - 1)) {
      return log.note_failed_get(turn->end, late, failed - late);
    }
  }
}

Interests Store::interests() {
  std::vector<const LookupLog*> logs;
  {
    const PolicyLock lock(core_.lock);
    for (const auto& [tenant, id] : catalog_.tenants.all()) {
      logs.push_back(&catalog_.tenants[id].lookup_log);
    }
  }
  Interests all;
  for (const LookupLog* log : logs) all.merge(log->interests());
  return all;
}

std::vector<std::pair<std::string, LookupLog::Turn>> Store::turns(std::string_view tenant,
                                                                  const std::string& session,
                                                                  std::vector<uint64_t> ends) {
  std::ranges::sort(ends);
  const LookupLog* log = nullptr;
  uint64_t wanted = 0;
  {
    const PolicyLock lock(core_.lock);
    const TenantId id = catalog_.tenants.named(tenant);
    log = &catalog_.tenants[id].lookup_log;
    wanted = SessionName{id, session}.hash();
  }
  std::unordered_map<uint64_t, std::string> spaces;
  for (const auto& [space, interest] : log->interests()) {
    spaces[catalog_.ghosts.stamp_of(space)] = space;
  }
  std::vector<std::pair<std::string, LookupLog::Turn>> found;
  for (const LookupLog::Turn& turn : log->turns()) {
    const bool own = !session.empty() && turn.session == wanted;
    if ((own || std::ranges::binary_search(ends, turn.end)) && spaces.contains(turn.stamp)) {
      found.emplace_back(spaces[turn.stamp], turn);
    }
  }
  return found;
}

}  // namespace ctxmem
