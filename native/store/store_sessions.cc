// The Store's calls on whole sessions, and prefetch.
#include <algorithm>

#include "store/store.h"

namespace ctxmem {
namespace {

constexpr uint64_t kMaxPinMs = uint64_t{24} * 3600 * 1000;

}  // namespace

// The available ones among these blocks and their ancestors, heads first.
std::vector<EntryId> Store::with_ancestors(std::span<const EntryId> ids, uint64_t now_ms) {
  const Index& index = catalog_.index;
  std::unordered_set<EntryId> seen{kNoEntry};
  std::vector<EntryId> heads_first;
  for (EntryId id : ids) {
    const auto chain = static_cast<ptrdiff_t>(heads_first.size());
    for (; seen.insert(id).second; id = index[id].parent) heads_first.push_back(id);
    std::reverse(heads_first.begin() + chain, heads_first.end());
  }
  std::erase_if(heads_first,
                [&](EntryId id) READS_INDEX { return !catalog_.is_available(index[id], now_ms); });
  return heads_first;
}

size_t Store::promote(std::span<const EntryId> heads_first, uint64_t now_ms) {
  PrefetchBudget budget(catalog_.arena.capacity());
  size_t cold = 0;
  std::optional<std::pair<ChainId, SpaceId>> run;  // neighbours mostly share both
  ChainId chain = kNoChain;
  for (const EntryId id : heads_first) {
    const Entry& entry = catalog_.index[id];
    if (const std::pair own(ChainId{entry.chain}, entry.space); run != own) {
      run = own;
      chain = catalog_.chains.expect(entry.chain, catalog_.index.space_of(entry), now_ms);
    }
    if (catalog_.use(id, chain, now_ms) && budget.wants(entry) && core_.faults.prefetch(id)) ++cold;
  }
  core_.wake_tier_readers();
  return cold;
}

size_t Store::prefetch(std::string_view space, Keys keys) {
  const WriteLock lock(core_.lock);
  const uint64_t now = core_.clock();
  return promote(with_ancestors(find_all(space, keys), now), now);
}

void Store::unpin(const std::optional<std::string>& tenant,
                  const std::optional<std::string>& session) {
  {
    WriteLock lock(core_.lock);
    const auto id = tenant ? std::optional(catalog_.tenants.named(*tenant)) : std::nullopt;
    core_.session_pins.end_matching(lock, id, session);
  }
  core_.changed.notify_all();
  core_.erase_purged();
}

SessionReply Store::session_call(const std::string& session, SessionAction action,
                                 uint64_t duration_ms, std::string_view tenant) {
  SessionName name{0, session};
  {
    const PolicyLock lock(core_.lock);
    name.tenant = catalog_.tenants.named(tenant);
    if (action == SessionAction::kToolCall || action == SessionAction::kPerson) {
      const Hint hint = action == SessionAction::kToolCall ? Hint::kToolCall : Hint::kPerson;
      catalog_.chains.hint(name.hash(), hint, core_.clock());
      return {};
    }
  }
  const SessionReply reply = change_session(name, action, duration_ms);
  core_.erase_purged();
  return reply;
}

SessionReply Store::change_session(const SessionName& session, SessionAction action,
                                   uint64_t duration_ms) {
  WriteLock lock(core_.lock);
  const uint64_t now = core_.clock();
  core_.session_pins.end_expired(lock, now);
  if (action != SessionAction::kPrefetch && (action != SessionAction::kPin || duration_ms == 0)) {
    core_.session_pins.end(session);
    core_.changed.notify_all();
  }
  std::vector<EntryId> blocks = catalog_.index.of_session(session.tenant, session.name);
  switch (action) {
    case SessionAction::kPrefetch:
      return {Status::kOk, promote(with_ancestors(blocks, now), now)};
    case SessionAction::kPin: {
      if (duration_ms == 0) return {};
      blocks = with_ancestors(blocks, now);
      if (!core_.session_pins.set(session, blocks, now + std::min(duration_ms, kMaxPinMs))) {
        return {Status::kFull, 0};
      }
      PrefetchBudget budget(catalog_.arena.capacity());
      for (const EntryId id : blocks) {
        if (budget.wants(catalog_.index[id])) core_.faults.prefetch(id);
      }
      core_.wake_tier_readers();
      return {Status::kOk, blocks.size()};
    }
    default:
      std::erase_if(blocks, [&](EntryId id) READS_INDEX {
        return !catalog_.is_available(catalog_.index[id], now);
      });
      for (const EntryId id : blocks) catalog_.demote(id, action == SessionAction::kRelease);
      return {Status::kOk, blocks.size()};
  }
}

}  // namespace ctxmem
