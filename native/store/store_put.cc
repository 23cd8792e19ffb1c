// The Store's write path: reserve, commit, flush.
#include "base/checksum.h"
#include "store/store.h"

namespace ctxmem {
namespace {

// A refused chain's next put names the last refused key as its parent. Were that key unknown, the
// rest would look like a new chain, and evict the head to store a tail that no lookup can reach.
void leave_stand_in(Catalog& catalog, ScopedPin& parent, ChainId chain, const Names::Hold& names,
                    const Key& last_key) WRITES_INDEX {
  ScopedPin end(catalog, catalog.pin_or_create(names, last_key));
  const EntryId above = catalog.index[parent.id()].parent();
  if (end.id() == kNoEntry && above != kNoEntry) {
    // The index is full, so the chain's last entry makes way.
    catalog.pin(above);
    parent.reset(above);
    end.reset(catalog.pin_or_create(names, last_key));
  }
  if (end.id() != kNoEntry && !catalog.index.is_ordered(catalog.index[end.id()])) {
    catalog.index[end.id()].chain = chain;
    catalog.attach(end.id(), parent.id());
    catalog.keep_as_stand_in(end.id());
  }
}

}  // namespace

Reservation Store::reserve(const Put& put, Millis timeout) {
  const auto give_up = Steady::now() + timeout;
  catalog_.chains.learn_if_due(core_.lock);
  recovery_.verify(put.space, put.keys);
  Reservation reservation;
  reservation.expect(put.keys.size());
  reservation.label_ = put.label;
  TenantId tenant = 0;
  LookupLog* log = nullptr;
  {
    WriteLock lock(core_.lock);
    WriteBehind& dirty = core_.dirty;
    tenant = catalog_.tenants.of_space(put.space);
    log = &catalog_.tenants[tenant].lookup_log;
    for (const uint64_t fallback : {catalog_.tenants[tenant].allowance.ttl_ms, ttl_ms_}) {
      if (reservation.label_.ttl_ms == 0) reservation.label_.ttl_ms = fallback;
    }
    reservation.receipt_.losses = dirty.losses();
    // A put that waits has reserved nothing, so puts that wait cannot block each other.
    for (;;) {
      if (!open_) {
        refuse(put, put.keys.size(), RejectReason::kDraining, reservation);
        break;
      }
      std::deque<ScopedPin> loaded;
      load_duplicates(put, lock, give_up, loaded);
      const bool last_try = Steady::now() >= give_up;
      // While write-behind makes progress, a timeout only tells the client to ask again.
      const ChainId chain = chain_of_put(put, tenant);
      reserve_some(lock, put, tenant, chain, last_try && !dirty.moving(), reservation);
      catalog_.chains.end_put(chain, put, reservation.count());
      loaded.clear();
      if (reservation.count() > 0 || put.keys.empty() || last_try) break;
      core_.to_write.notify_all();
      core_.changed.wait_until(lock, std::min(give_up, dirty.stalls_at()));
    }
    reservation.receipt_.ticket = dirty.last_ticket();
  }
  if (!put.label.session.empty()) {
    log->note_put(put.keys, SessionName{tenant, put.label.session}.hash());
  }
  return reservation;
}

// A cold copy may have been damaged, or evicted by the node behind this one, without notice. Only
// reading it shows that the put's own bytes are not needed.
void Store::load_duplicates(const Put& put, WriteLock& lock, Steady::time_point give_up,
                            std::deque<ScopedPin>& pins) {
  if (!verify_duplicates_ || catalog_.segments.empty()) return;
  const uint64_t now = core_.clock();
  const Index& index = catalog_.index;
  Index::IdGroup group{};
  for (size_t i = 0; i < put.keys.size(); ++i) {
    lock.step();
    if (i % Index::kGroup == 0) {
      group = index.find_group(index.names.find_space(put.space), put.keys.subspan(i));
    }
    // The lock may have been yielded since the search. reserve_some() stops at a block that this
    // overlooks, and the put then comes back for it.
    if (group[i % Index::kGroup] == kNoEntry) continue;
    const EntryId id = index.find(put.space, put.keys[i]);
    const Entry& entry = catalog_.index[id];
    if (!catalog_.is_available(entry, now) || entry.resident() || entry.suspect()) continue;
    catalog_.pin(id);
    pins.emplace_back(catalog_, id);
    if (core_.loads.demand(lock, id)) continue;
    pins.pop_back();
    break;
  }
  if (pins.empty()) return;
  core_.wake_tier_readers();
  const auto loading = [&](const ScopedPin& pin)
                           READS_INDEX { return catalog_.index.details(pin.id()).loading; };
  core_.changed.wait_until(lock, give_up, [&] { return std::ranges::none_of(pins, loading); });
}

ChainId Store::chain_of_put(const Put& put, TenantId tenant) {
  if (put.keys.empty()) return kNoChain;
  const Index& index = catalog_.index;
  const Entry& last = index[index.find(put.space, put.keys.back())];
  const ChainId owner = last.stored() ? ChainId{last.chain} : kNoChain;
  const bool rooted = !put.parent || index[index.find(put.space, *put.parent)].stored();
  // With a cold tier no put is declined, since its blocks reach that tier only through DRAM.
  const bool may_decline = !core_.dirty.enabled();
  return catalog_.chains.begin_put(put, SessionName{tenant, put.label.session}.hash(), owner,
                                   rooted, may_decline, core_.clock());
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
void Store::reserve_some(WriteLock& lock, const Put& put, TenantId tenant, ChainId chain,
                         bool last_try, Reservation& out) {
  Traffic& traffic = catalog_.tenants[tenant].traffic;
  Index& index = catalog_.index;
  if (put.chain && put.parent && out.label_.salt.empty()) {
    const EntryId above = index.find(put.space, *put.parent);
    if (above != kNoEntry) out.label_.salt = index.label_of(index[above]).salt;
  }
  const Names::Hold names = catalog_.hold_names(tenant, put.space, out.label_);
  const uint64_t now = core_.clock();
  ScopedPin parent(catalog_,
                   put.chain && put.parent ? catalog_.pin_or_create(names, *put.parent) : kNoEntry);

  const auto in_steps = [&](const auto& evicting_call) WRITES_INDEX {
    for (;; catalog_.chains.yield_in_put(lock)) {
      if (auto result = evicting_call(); result || !catalog_.was_interrupted()) return result;
    }
  };
  // How many keys ahead it asks for the hash table, so that the cache misses overlap.
  constexpr size_t kAhead = 4;
  bool over_quota = false;
  for (size_t i = 0; i < put.keys.size(); ++i) {
    if ((i + 1) % StoreLock::kStep == 0) catalog_.chains.yield_in_put(lock);
    if (catalog_.chains.declined()) break;
    if (i + kAhead < put.keys.size()) index.prefetch(names.space(), put.keys[i + kAhead]);
    const uint32_t size = put.sizes[i];
    if (Arena::footprint(size) > catalog_.arena.capacity()) {
      refuse(put, 1, RejectReason::kTooLarge, out);
      continue;
    }
    if (index.room() == 0 && index.find(names.space(), put.keys[i]) == kNoEntry) {
      in_steps([&]() WRITES_INDEX { return catalog_.make_room_for_entry(tenant); });
      if (catalog_.chains.declined()) break;
    }
    const EntryId known = index.find(names.space(), put.keys[i]);
    const bool present = catalog_.use(known, chain, now) && !index[known].suspect();
    const bool duplicate = present && (index[known].resident() || !verify_duplicates_);
    // A block whose only copy is out of reach, or suspect, is replaced by the put's.
    if (!present && index[known].stored()) catalog_.drop(known, LookupOutcome::kTierDown);
    const ScopedPin block(catalog_, catalog_.pin_or_create(names, put.keys[i]));
    std::optional<Arena::Run> run;
    if (block.id() != kNoEntry) {
      index[block.id()].chain = chain;
      catalog_.attach(block.id(), parent.id());
      if (!present && core_.dirty.admits(reserved_bytes_)) {
        over_quota = !in_steps([&]() WRITES_INDEX { return catalog_.fit_quota(tenant, size); });
        if (!over_quota)
          run = in_steps([&]() WRITES_INDEX { return catalog_.allocate(tenant, size); });
      }
    }
    if (duplicate) {
      ++traffic.duplicates;
      persist_duplicate(block.id());
      out.add(Status::kOk);
    } else if (run) {
      catalog_.pin(block.id());
      const Lease::Allocation allocation{block.id(), static_cast<uint32_t>(out.count()), size,
                                         *run};
      claims_of(out).reserved.push_back(allocation);
      count_reserved(allocation, 1);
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
    leave_stand_in(catalog_, parent, chain, names, put.keys.back());
  }
}

void Store::commit(Reservation& reservation) {
  if (!reservation.claims_) return;
  std::vector<uint32_t> checksums;
  if (catalog_.records) {
    for (size_t i = 0; i < reservation.count(); ++i)
      checksums.push_back(checksum_of(reservation.pieces(i)));
    catalog_.records->make_room(checksums.size());
  }
  // This ends every claim, so the handle must not release them again.
  const std::unique_ptr<Lease::Claims> claims(reservation.claims_.release());
  {
    WriteLock lock(core_.lock);
    const uint64_t now = core_.clock();
    const EntryId first = claims->reserved.front().id;
    const SessionName session{catalog_.index.tenant_of(first), reservation.label_.session};
    const Names::Hold names = catalog_.hold_names(
        session.tenant, catalog_.index.space_of(catalog_.index[first]), reservation.label_);
    Traffic& traffic = catalog_.tenants[session.tenant].traffic;
    for (const Lease::Allocation& allocation : claims->reserved) {
      const Entry& entry = catalog_.index[allocation.id];
      reservation.statuses_[allocation.block] = entry.named() ? Status::kOk : Status::kBusy;
      count_reserved(allocation, -1);
      if (entry.named() && !entry.resident()) {
        catalog_.fill(allocation.id, allocation.run, allocation.size, names.label(), now);
        if (catalog_.records) catalog_.record(allocation.id, checksums[allocation.block]);
        ++traffic.stored;
        traffic.stored_bytes += allocation.size;
      } else {
        catalog_.arena.free(allocation.run, allocation.size);
        ++(entry.named() ? traffic.duplicates
                         : traffic.refused[static_cast<size_t>(RejectReason::kBusy)]);
      }
      if (entry.named()) {
        core_.persist(allocation.id);
        core_.session_pins.extend(session, allocation.id);
      }
      catalog_.unpin(allocation.id);
      lock.step();
    }
    reservation.receipt_.ticket = core_.dirty.last_ticket();
    --leases_;
  }
  core_.changed.notify_all();
}

// The node behind this one may have evicted its copy, so it is offered the block again.
void Store::persist_duplicate(EntryId id) {
  const Entry& entry = catalog_.index[id];
  if (entry.resident() && entry.has_location() && catalog_.index.tier_of(entry) == Tier::kPeer) {
    catalog_.clear_location(id, LookupOutcome::kEvicted);
  }
  core_.persist(id);
}

Store::Flushed Store::flush(uint64_t ticket, Millis timeout) {
  PolicyLock lock(core_.lock);
  WriteBehind& dirty = core_.dirty;
  if (!dirty.enabled()) return {FlushState::kFailed, 0};
  dirty.want_synced(ticket);
  core_.to_write.notify_all();
  core_.to_sync.notify_one();
  core_.changed.wait_for(lock, timeout, [&]() USES_POLICY {
    return dirty.flush_state(ticket) != FlushState::kProgressing;
  });
  return {dirty.flush_state(ticket), dirty.losses()};
}

}  // namespace ctxmem
