// The Store's calls on whole sessions, and prefetch.
#include <algorithm>
#include <ranges>

#include "store/store.h"

namespace ctxmem {
namespace {

constexpr uint64_t kMaxPinMs = uint64_t{24} * 3600 * 1000;

}  // namespace

// The available ones among these blocks and their ancestors, heads first. It yields the lock, so a
// block may have gone by the time that it returns.
std::vector<EntryRef> Store::with_ancestors(ReadLock& lock, std::span<const EntryRef> blocks) {
  const Index& index = catalog_.index;
  const uint64_t now = core_.clock();
  std::unordered_set<EntryId> seen{kNoEntry};
  std::vector<EntryRef> heads_first;
  for (const EntryRef& block : blocks) {
    const auto chain = static_cast<ptrdiff_t>(heads_first.size());
    lock.yield();
    for (EntryRef at = block; at.is_same_key(index) && seen.insert(at.id).second; lock.yield()) {
      if (catalog_.is_available(index[at.id], now)) heads_first.push_back(at);
      at = {index, index[at.id].parent()};
    }
    std::reverse(heads_first.begin() + chain, heads_first.end());
  }
  return heads_first;
}

std::vector<EntryRef> Store::with_ancestors(ReadLock& lock, std::string_view space, Keys keys) {
  std::vector<EntryRef> blocks;
  UseBatch none(catalog_);
  find_each(lock, none, space, keys, [&](size_t, EntryId id) READS_INDEX {
    blocks.emplace_back(catalog_.index, id);
    return true;
  });
  return with_ancestors(lock, blocks);
}

size_t Store::promote(std::span<const EntryRef> heads_first) {
  PrefetchBudget budget(catalog_.arena.capacity());
  size_t cold = 0;
  std::optional<std::pair<ChainId, SpaceId>> run;  // neighbours mostly share both
  ChainId chain = kNoChain;
  WriteLock lock(core_.lock);
  const uint64_t now = core_.clock();
  for (const EntryRef& block : heads_first) {
    lock.step();
    if (!block.is_still_stored(catalog_.index)) continue;
    const Entry& entry = catalog_.index[block.id];
    if (const std::pair own(ChainId{entry.chain}, catalog_.index.space_id(entry)); run != own) {
      run = own;
      chain = catalog_.chains.expect(entry.chain, catalog_.index.space_of(entry), now);
    }
    if (catalog_.use(block.id, chain, now) && budget.wants(catalog_.index, entry)) {
      cold += core_.loads.prefetch(block.id) ? 1 : 0;
    }
  }
  core_.wake_tier_readers();
  return cold;
}

size_t Store::prefetch(std::string_view space, Keys keys) {
  std::vector<EntryRef> blocks;
  {
    ReadLock lock(core_.lock);
    blocks = with_ancestors(lock, space, keys);
  }
  return promote(blocks);
}

void Store::unpin(const std::optional<std::string>& tenant,
                  const std::optional<std::string>& session) {
  {
    WriteLock lock(core_.lock);
    const auto id = tenant ? std::optional(catalog_.tenants.named(*tenant)) : std::nullopt;
    core_.session_pins.end_matching(lock, id, session);
  }
  core_.changed.notify_all();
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
  const bool pins = action == SessionAction::kPin && duration_ms > 0;
  const bool prefetches = action == SessionAction::kPrefetch;
  if (!prefetches) {
    {
      WriteLock lock(core_.lock);
      core_.session_pins.end_expired(lock, core_.clock());
      if (!pins) core_.session_pins.end(name);
    }
    core_.changed.notify_all();
  }
  SessionReply reply;
  if (pins) {
    reply = pin_session(name, duration_ms);
  } else if (prefetches) {
    reply.blocks = promote(blocks_of(name, true));
  } else if (action != SessionAction::kPin) {
    reply.blocks = demote(blocks_of(name, false), action == SessionAction::kRelease);
  }
  return reply;
}

std::vector<EntryRef> Store::blocks_of(const SessionName& session, bool ancestors_too) {
  ReadLock lock(core_.lock);
  std::vector<EntryRef> blocks;
  for (const EntryId id : catalog_.index.of_session(session.tenant, session.name)) {
    blocks.emplace_back(catalog_.index, id);
  }
  return ancestors_too ? with_ancestors(lock, blocks) : blocks;
}

// A pin is granted whole or not at all, so it is made in one hold of the lock.
SessionReply Store::pin_session(const SessionName& session, uint64_t duration_ms) {
  const std::vector<EntryRef> blocks = blocks_of(session, true);
  const WriteLock lock(core_.lock);
  std::vector<EntryId> ids;
  for (const EntryRef& block : blocks) {
    if (block.is_still_stored(catalog_.index)) ids.push_back(block.id);
  }
  if (!core_.session_pins.set(session, ids, core_.clock() + std::min(duration_ms, kMaxPinMs))) {
    return {Status::kFull, 0};
  }
  // A put may have been committed since the search, before there was a pin for it to join.
  for (const EntryId id : catalog_.index.of_session(session.tenant, session.name)) {
    if (catalog_.is_available(catalog_.index[id], core_.clock()))
      core_.session_pins.extend(session, id);
  }
  PrefetchBudget budget(catalog_.arena.capacity());
  for (const EntryId id : ids) {
    if (budget.wants(catalog_.index, catalog_.index[id])) core_.loads.prefetch(id);
  }
  core_.wake_tier_readers();
  return {Status::kOk, ids.size()};
}

size_t Store::demote(std::span<const EntryRef> blocks, bool everywhere) {
  size_t demoted = 0;
  WriteLock lock(core_.lock);
  const uint64_t now = core_.clock();
  // Leaves come first, or the last block would take its whole chain out of DRAM in one step.
  for (const EntryRef& block : std::views::reverse(blocks)) {
    lock.step();
    if (!block.is_same_key(catalog_.index) ||
        !catalog_.is_available(catalog_.index[block.id], now)) {
      continue;
    }
    catalog_.demote(block.id, everywhere);
    ++demoted;
  }
  return demoted;
}

}  // namespace ctxmem
