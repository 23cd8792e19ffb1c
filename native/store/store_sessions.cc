// The Store's calls on whole sessions, and prefetch.
#include <algorithm>

#include "store/store.h"

namespace ctxmem {

// The available ones among these blocks and their ancestors, heads first.
std::vector<EntryId> Store::with_ancestors(std::span<const EntryId> ids, uint64_t now_ms) {
  std::unordered_set<EntryId> seen{kNoEntry};
  std::vector<EntryId> heads_first;
  for (EntryId id : ids) {
    const auto chain = static_cast<ptrdiff_t>(heads_first.size());
    for (; seen.insert(id).second; id = catalog_.index[id].parent) heads_first.push_back(id);
    std::reverse(heads_first.begin() + chain, heads_first.end());
  }
  std::erase_if(heads_first, [&](EntryId id) { return !catalog_.available(id, now_ms); });
  return heads_first;
}

size_t Store::promote(std::span<const EntryId> heads_first, uint64_t now_ms) {
  size_t budget = faults_.prefetch_budget();
  size_t cold = 0;
  std::optional<std::pair<ChainId, SpaceId>> run;  // neighbours mostly share both
  ChainId chain = kNoChain;
  for (const EntryId id : heads_first) {
    const Entry& entry = catalog_.index[id];
    if (run != std::pair(entry.chain, entry.space)) {
      run = {entry.chain, entry.space};
      chain = catalog_.chains.expect(entry.chain, catalog_.index.spaces[entry.space], now_ms);
    }
    if (catalog_.use(id, chain, now_ms) && faults_.prefetch(id, budget)) ++cold;
  }
  wake_readers();
  return cold;
}

size_t Store::prefetch(std::string_view space, Keys keys) {
  const Lock lock(mutex_);
  const uint64_t now = clock_();
  return promote(with_ancestors(find_all(space, keys), now), now);
}

void Store::unpin(const std::optional<std::string>& tenant,
                  const std::optional<std::string>& session) {
  const Lock lock(mutex_);
  const auto id = tenant ? std::optional(catalog_.tenants.named(*tenant)) : std::nullopt;
  session_pins_.end_if([&](const SessionName& name) {
    return id.value_or(name.tenant) == name.tenant && (!session || session == name.name);
  });
  changed_.notify_all();
}

SessionReply Store::session_call(const std::string& session, SessionAction action,
                                 uint64_t duration_ms, std::string_view tenant) {
  const Lock lock(mutex_);
  const SessionName name{catalog_.tenants.named(tenant), session};
  const uint64_t now = clock_();
  if (action == SessionAction::kToolCall || action == SessionAction::kPerson) {
    const Hint hint = action == SessionAction::kToolCall ? Hint::kToolCall : Hint::kPerson;
    catalog_.chains.hint(name.hash(), hint, now);
    return {};
  }
  session_pins_.end_expired(now);
  if (action != SessionAction::kPrefetch && (action != SessionAction::kPin || duration_ms == 0)) {
    session_pins_.end(name);
    changed_.notify_all();
  }
  std::vector<EntryId> blocks = catalog_.index.of_session(name.tenant, session);
  switch (action) {
    case SessionAction::kPrefetch:
      return {Status::kOk, promote(with_ancestors(blocks, now), now)};
    case SessionAction::kPin: {
      if (duration_ms == 0) return {};
      blocks = with_ancestors(blocks, now);
      if (!session_pins_.set(name, blocks, now + std::min(duration_ms, kMaxPinMs))) {
        return {Status::kFull, 0};
      }
      size_t budget = faults_.prefetch_budget();
      for (const EntryId id : blocks) faults_.prefetch(id, budget);
      wake_readers();
      return {Status::kOk, blocks.size()};
    }
    default:
      std::erase_if(blocks, [&](EntryId id) { return !catalog_.available(id, now); });
      for (const EntryId id : blocks) catalog_.demote(id, action == SessionAction::kRelease);
      return {Status::kOk, blocks.size()};
  }
}

}  // namespace ctxmem
