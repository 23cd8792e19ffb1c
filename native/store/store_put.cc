// The Store's write path: reserve, commit, flush.
#include "store/store.h"

namespace ctxmem {
namespace {

// A refused chain's next put names the last refused key as its parent. Were that key unknown, the
// rest would look like a new chain, and evict the head to store a tail that no lookup can reach.
void leave_stand_in(Catalog& catalog, ScopedPin& parent, ChainId chain, const auto& pin_last_key) {
  ScopedPin end(catalog, pin_last_key());
  const EntryId above = catalog.index[parent.id()].parent;
  if (end.id() == kNoEntry && above != kNoEntry) {
    // The index is full, so the chain's last entry makes way.
    catalog.pin(above);
    parent.reset(above);
    end.reset(pin_last_key());
  }
  if (end.id() != kNoEntry && !catalog.index[end.id()].ordered()) {
    catalog.index[end.id()].chain = chain;
    catalog.attach(end.id(), parent.id());
    catalog.keep_as_stand_in(end.id());
  }
}

}  // namespace

Reservation Store::reserve(const Put& put, Millis timeout) {
  const auto give_up = Steady::now() + timeout;
  Reservation reservation;
  reservation.label_ = put.label;
  Lock lock(mutex_);
  const TenantId tenant = catalog_.tenants.of_space(put.space);
  Account& account = catalog_.tenants[tenant];
  for (const uint64_t fallback : {account.allowance.ttl_ms, ttl_ms_}) {
    if (reservation.label_.ttl_ms == 0) reservation.label_.ttl_ms = fallback;
  }
  reservation.receipt_.losses = dirty_.losses();
  if (!put.label.session.empty()) {
    account.lookup_log.note_put(put.keys, SessionName{tenant, put.label.session}.hash());
  }
  // A waiter holds nothing, so waiters cannot block each other.
  for (;;) {
    if (!open_) {
      refuse(put, put.keys.size(), RejectReason::kDraining, reservation);
      break;
    }
    std::deque<ScopedPin> loaded;
    load_duplicates(put, lock, give_up, loaded);
    const bool last_try = Steady::now() >= give_up;
    // While write-behind moves, running out of timeout only means "ask again".
    const ChainId chain = chain_of_put(put, tenant);
    reserve_some(put, tenant, chain, last_try && !dirty_.moving(), reservation);
    catalog_.chains.end_put(chain, put, reservation.count());
    loaded.clear();
    if (reservation.count() > 0 || put.keys.empty() || last_try) break;
    to_write_.notify_all();
    changed_.wait_until(lock, std::min(give_up, dirty_.stalls_at()));
  }
  reservation.receipt_.ticket = dirty_.last_ticket();
  return reservation;
}

// A cold copy may have been damaged, or evicted by the node behind this one, without a word. Only
// reading it shows that the put's own bytes are not needed.
void Store::load_duplicates(const Put& put, Lock& lock, Steady::time_point give_up,
                            std::deque<ScopedPin>& pins) {
  if (!verify_duplicates_ || catalog_.segments.empty()) return;
  const uint64_t now = clock_();
  for (const EntryId id : find_all(put.space, put.keys)) {
    const Entry& entry = catalog_.index[id];
    if (!catalog_.available(id, now) || entry.resident || entry.suspect) continue;
    if (!faults_.demand(id)) break;
    catalog_.pin(id);
    pins.emplace_back(catalog_, id);
  }
  if (pins.empty()) return;
  wake_readers();
  const auto loading = [&](const ScopedPin& pin) { return catalog_.index[pin.id()].loading; };
  changed_.wait_until(lock, give_up, [&] { return std::ranges::none_of(pins, loading); });
}

ChainId Store::chain_of_put(const Put& put, TenantId tenant) {
  if (put.keys.empty()) return kNoChain;
  const std::array ends{put.parent.value_or(put.keys.back()), put.keys.back()};
  const std::vector<EntryId> ids = find_all(put.space, ends);
  const Entry& last = catalog_.index[ids[1]];
  const bool rooted = !put.parent || catalog_.index[ids[0]].stored();
  // With a cold tier, DRAM is also the way there.
  return catalog_.chains.begin_put(put, SessionName{tenant, put.label.session}.hash(),
                                   last.stored() ? last.chain : kNoChain, rooted, !dirty_.enabled(),
                                   clock_());
}

// Answers the put's next `count` blocks.
void Store::refuse(const Put& put, size_t count, RejectReason why, Reservation& out) {
  const Status status = why == RejectReason::kTooLarge ? Status::kTooLarge : Status::kFull;
  const bool passing = why == RejectReason::kBusy || why == RejectReason::kDraining ||
                       (why == RejectReason::kQuota && space_may_come());
  const uint64_t stamp = catalog_.ghosts.stamp_of(put.space);
  account_of(put.space).traffic.refused[static_cast<size_t>(why)] += count;
  for (const Key& key : put.keys.subspan(out.count(), count)) {
    catalog_.ghosts.note(stamp, key, LookupOutcome::kRefused);
    out.add(passing ? Status::kBusy : status);
  }
}

// Takes blocks from the front of the put until one finds no room.
void Store::reserve_some(const Put& put, TenantId tenant, ChainId chain, bool last_try,
                         Reservation& out) {
  Traffic& traffic = catalog_.tenants[tenant].traffic;
  Index& index = catalog_.index;
  const auto space = catalog_.hold_space(tenant, put.space);
  if (put.chain && put.parent && out.label_.salt.empty()) {
    const EntryId above = index.find(space.id(), *put.parent);
    if (above != kNoEntry) out.label_.salt = index.labels[index[above].label].salt;
  }
  const auto label = catalog_.hold_label(tenant, out.label_);
  const auto pin = [&](const Key& key) {
    return catalog_.pin_or_create(tenant, space.id(), key, label.id());
  };
  const uint64_t now = clock_();
  ScopedPin parent(catalog_, put.chain && put.parent ? pin(*put.parent) : kNoEntry);

  bool over_quota = false;
  for (size_t i = 0; i < put.keys.size(); ++i) {
    if (catalog_.chains.declined()) break;
    const uint32_t size = put.sizes[i];
    if (Arena::footprint(size) > catalog_.arena.capacity()) {
      refuse(put, 1, RejectReason::kTooLarge, out);
      continue;
    }
    const EntryId known = index.find(space.id(), put.keys[i]);
    const bool present = catalog_.use(known, chain, now) && !index[known].suspect;
    const bool duplicate = present && (index[known].resident || !verify_duplicates_);
    // Its cold copy is out of reach.
    if (!present && index[known].stored()) catalog_.drop(known, LookupOutcome::kTierDown);
    const ScopedPin block(catalog_, pin(put.keys[i]));
    std::optional<Arena::Run> run;
    if (block.id() != kNoEntry) {
      index[block.id()].chain = chain;
      catalog_.attach(block.id(), parent.id());
      if (!present && dirty_.admits(reserved_bytes_)) {
        over_quota = !catalog_.fit_quota(tenant, size);
        if (!over_quota) run = catalog_.allocate(tenant, size);
      }
    }
    if (duplicate) {
      ++traffic.duplicates;
      persist_duplicate(block.id());
      out.add(Status::kOk);
    } else if (run) {
      claim(out, block.id(), size, run);
      catalog_.arena.locate(*run, size, out.pieces_);
      out.add(Status::kWanted, size);
    } else if (!catalog_.chains.declined() && (i > 0 || (space_may_come() && !last_try))) {
      return;
    } else {
      break;
    }
    if (put.chain) parent.follow(block);
  }
  if (catalog_.chains.declined())
    refuse(put, put.keys.size() - out.count(), RejectReason::kDeclined, out);
  if (out.count() > 0 || put.keys.empty()) return;
  const RejectReason lack = space_may_come() ? RejectReason::kBusy : RejectReason::kFull;
  refuse(put, put.keys.size(), over_quota ? RejectReason::kQuota : lack, out);
  if (parent.id() != kNoEntry && catalog_.fit_quota(tenant, 0)) {
    leave_stand_in(catalog_, parent, chain, [&] { return pin(put.keys.back()); });
  }
}

void Store::commit(Reservation& reservation) {
  if (!reservation.claims_) return;
  {
    const Lock lock(mutex_);
    const uint64_t now = clock_();
    const TenantId tenant = catalog_.index[reservation.claims_->list.front().id].tenant;
    const auto label = catalog_.hold_label(tenant, reservation.label_);
    for (Lease::Claim& claim : reservation.claims_->list) {
      const Entry& entry = catalog_.index[claim.id];
      Traffic& traffic = catalog_.account(claim.id).traffic;
      reservation.statuses_[claim.block] = entry.named ? Status::kOk : Status::kBusy;
      if (!entry.named) {
        ++traffic.refused[static_cast<size_t>(RejectReason::kBusy)];
        continue;
      }
      if (entry.resident) {
        ++traffic.duplicates;
      } else {
        catalog_.fill(claim.id, *std::exchange(claim.reserved, {}), claim.size, label.id(), now);
        unreserve(claim);
        ++traffic.stored;
        traffic.stored_bytes += claim.size;
      }
      persist(claim.id);
      session_pins_.extend({tenant, reservation.label_.session}, claim.id);
    }
    reservation.receipt_.ticket = dirty_.last_ticket();
  }
  reservation.claims_.reset();
}

// Queues a block for write-behind, unless it has a cold copy or is on its way to one.
void Store::persist(EntryId id) {
  if (!dirty_.enabled() || catalog_.index[id].dirty || catalog_.has_cold_copy(id)) return;
  if (dirty_.push(id)) to_write_.notify_one();
}

// The node behind this one may have evicted its copy, so it is offered the block again.
void Store::persist_duplicate(EntryId id) {
  if (catalog_.index[id].resident && catalog_.is_on_peer(id))
    catalog_.clear_location(id, LookupOutcome::kEvicted);
  persist(id);
}

Store::Flushed Store::flush(uint64_t ticket, Millis timeout) {
  Lock lock(mutex_);
  if (!dirty_.enabled()) return {FlushState::kFailed, 0};
  dirty_.want_synced(ticket);
  to_write_.notify_all();
  to_sync_.notify_one();
  changed_.wait_for(lock, timeout,
                    [&] { return dirty_.flush_state(ticket) != FlushState::kProgressing; });
  return {dirty_.flush_state(ticket), dirty_.losses()};
}

}  // namespace ctxmem
