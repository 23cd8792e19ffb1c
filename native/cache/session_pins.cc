#include "cache/session_pins.h"

namespace ctxmem {

bool SessionPins::allows(TenantId tenant, uint64_t bytes) {
  const double share = catalog_.tenants[tenant].allowance.share;
  return static_cast<double>(bytes) <= share * static_cast<double>(quota_);
}

void SessionPins::add(Pin& pin, EntryId id) {
  Entry& entry = catalog_.index[id];
  if (!pin.blocks.insert(id).second) return;
  pin.bytes += Arena::footprint(catalog_.index.size_of(entry));
  catalog_.account(id).pinned_bytes += Arena::footprint(catalog_.index.size_of(entry));
  if (++holders_[id] > 1) return;
  catalog_.index.expand(id).held = true;
  catalog_.pin(id);
  ++pins_;
}

void SessionPins::remove(Pin& pin, EntryId id) {
  Entry& entry = catalog_.index[id];
  pin.bytes -= Arena::footprint(catalog_.index.size_of(entry));
  catalog_.account(id).pinned_bytes -= Arena::footprint(catalog_.index.size_of(entry));
  if (--holders_[id] > 0) return;
  holders_.erase(id);
  catalog_.index.expand(id).held = false;
  catalog_.unpin(id);
  --pins_;
}

bool SessionPins::set(const SessionName& session, std::span<const EntryId> blocks,
                      uint64_t until_ms) {
  const auto old = by_session_.find(session);
  uint64_t wanted = catalog_.tenants[session.tenant].pinned_bytes -
                    (old != by_session_.end() ? old->second.bytes : 0);
  for (const EntryId id : blocks) wanted += Arena::footprint(catalog_.index.size_of(id));
  if (!allows(session.tenant, wanted)) return false;
  Account& account = catalog_.tenants[session.tenant];
  if (old == by_session_.end() && account.pinned_sessions >= account.part_of(kMaxSessions))
    return false;
  Pin pin;
  pin.until_ms = until_ms;
  for (const EntryId id : blocks) add(pin, id);
  end(session);
  by_session_.emplace(session, std::move(pin));
  by_expiry_.emplace(until_ms, session);
  ++account.pinned_sessions;
  return true;
}

void SessionPins::extend(const SessionName& session, EntryId id) {
  const auto found = by_session_.find(session);
  if (found == by_session_.end()) return;
  Pin& pin = found->second;
  const Index& index = catalog_.index;
  // Were the quota checked last, each block past it would walk the whole unheld tail again.
  uint64_t wanted = catalog_.tenants[session.tenant].pinned_bytes;
  std::vector<EntryId> unheld;
  for (; index[id].stored() && !pin.blocks.contains(id); id = index[id].parent()) {
    wanted += Arena::footprint(index.size_of(id));
    if (!allows(session.tenant, wanted)) return;
    unheld.push_back(id);
  }
  for (const EntryId one : unheld) add(pin, one);
}

void SessionPins::end(std::map<SessionName, Pin>::iterator pin) {
  for (const EntryId id : pin->second.blocks) remove(pin->second, id);
  by_expiry_.erase({pin->second.until_ms, pin->first});
  --catalog_.tenants[pin->first.tenant].pinned_sessions;
  by_session_.erase(pin);
}

void SessionPins::end(const SessionName& session) {
  if (const auto found = by_session_.find(session); found != by_session_.end()) end(found);
}

template <typename Visit>
void SessionPins::for_each(WriteLock& lock, Visit visit) {
  for (auto pin = by_session_.begin(); pin != by_session_.end();) {
    const SessionName name = pin->first;
    visit(pin) ? lock.yield() : lock.step();
    pin = by_session_.upper_bound(name);
  }
}

void SessionPins::end_matching(WriteLock& lock, std::optional<TenantId> tenant,
                               const std::optional<std::string>& session) {
  for_each(lock, [&](auto pin) WRITES_INDEX {
    const SessionName& name = pin->first;
    const bool matches =
        tenant.value_or(name.tenant) == name.tenant && (!session || session == name.name);
    if (matches) end(pin);
    return matches;
  });
}

void SessionPins::end_expired(WriteLock& lock, uint64_t now_ms) {
  while (!by_expiry_.empty() && by_expiry_.begin()->first <= now_ms) {
    end(by_session_.find(by_expiry_.begin()->second));
    lock.yield();
  }
}

void SessionPins::remove_dropped(WriteLock& lock) {
  const uint64_t drops = catalog_.totals.held_drops;
  if (drops_seen_ == drops) return;
  for_each(lock, [&](auto named) WRITES_INDEX {
    Pin& pin = named->second;
    std::erase_if(pin.blocks, [&](EntryId id) WRITES_INDEX {
      if (catalog_.index[id].named()) return false;
      remove(pin, id);
      return true;
    });
    return true;
  });
  drops_seen_ = drops;
}

}  // namespace ctxmem
