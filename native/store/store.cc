#include "store/store.h"

#include <algorithm>

#include "base/ranges.h"

namespace ctxmem {

void Lease::Release::operator()(Claims* claims) const {
  const std::unique_ptr<Claims> owned(claims);
  owned->store->release(*owned);
}

void Lease::narrow(uint32_t offset, uint32_t length) {
  std::vector<Bytes> kept;
  std::vector<size_t> first_kept{0};
  for (size_t i = 0; i < count(); ++i) {
    RangeCursor block(pieces(i));
    block.take(std::min(offset, sizes_[i]));
    sizes_[i] = std::min(length, static_cast<uint32_t>(block.left()));
    std::ranges::copy(block.take(sizes_[i]), std::back_inserter(kept));
    first_kept.push_back(kept.size());
  }
  pieces_ = std::move(kept);
  first_piece_ = std::move(first_kept);
}

Store::Store(const Settings& settings, Clock clock)
    : clock_(std::move(clock)),
      catalog_(settings.capacity, settings.max_blocks, settings.max_name_bytes, settings.retention,
               settings.tenant_of, settings.ghost_entries),
      session_pins_(catalog_, settings.pin_quota),
      prefetch_on_lookup_(settings.prefetch_on_lookup),
      verify_duplicates_(settings.verify_duplicates),
      logs_lookups_(settings.ghost_entries > 0),
      ttl_ms_(settings.ttl_ms) {}

void Store::allow(const std::map<std::string, Allowance>& tenants) {
  const Lock lock(mutex_);
  catalog_.tenants.allow(tenants);
}

std::vector<EntryId> Store::find_all(std::string_view space, Keys keys) const {
  std::vector<EntryId> ids(keys.size(), kNoEntry);
  if (const auto known = catalog_.index.spaces.find(space)) {
    catalog_.index.find_all(*known, keys, ids.data());
  }
  return ids;
}

void Store::wake_readers() {
  for (const Tier tier : {Tier::kFlash, Tier::kObject, Tier::kPeer}) {
    if (faults_.waiting(tier)) to_read_[static_cast<size_t>(tier)].notify_one();
  }
}

// kNoChain if a lookup has gone before, so that the blocks stay with the chains that have them.
ChainId Store::chain_of_read(std::string_view space, Keys keys, std::span<const EntryId> ids,
                             uint64_t now_ms) {
  const auto stored = [&](EntryId id) { return catalog_.index[id].stored(); };
  const auto first = std::ranges::find_if(ids, stored);
  if (first == ids.end() || catalog_.chains.is_being_served(catalog_.index[*first].chain, now_ms)) {
    return kNoChain;
  }
  const ChainId chain = catalog_.chains.ask(space, keys, true, now_ms);
  catalog_.chains.answered(chain, std::ranges::count_if(ids, stored), {});
  return chain;
}

// Pins blocks from the front, and asks for the cold ones, until one finds no room. Returns their
// entries, with kNoEntry for a miss.
std::vector<EntryId> Store::pin_or_fault(std::string_view space, Keys keys, bool last_try,
                                         Lease& lease) {
  const uint64_t now = clock_();
  std::vector<EntryId> ids = find_all(space, keys);
  const ChainId chain = chain_of_read(space, keys, ids, now);
  for (size_t i = 0; i < ids.size(); ++i) {
    if (!catalog_.use(ids[i], chain != kNoChain ? chain : catalog_.index[ids[i]].chain, now)) {
      ids[i] = kNoEntry;
      continue;
    }
    const bool cold = !catalog_.index[ids[i]].resident;
    if (cold && !faults_.demand(ids[i]) && !last_try) {
      ids.resize(i);
      break;
    }
    catalog_.account(ids[i]).traffic.cold_hits += cold ? 1 : 0;
    catalog_.settle_prefetch(ids[i], true);
    claim(lease, ids[i], 0, std::nullopt);
    catalog_.chains.fetched(catalog_.index[ids[i]].chain);
  }
  wake_readers();
  return ids;
}

Lease Store::read(std::string_view space, Keys keys, Millis timeout, const Portion& portion) {
  const auto give_up = Steady::now() + timeout;
  Lease lease;
  Lock lock(mutex_);
  std::vector<EntryId> ids;
  for (bool last_try = false;;) {
    ids = pin_or_fault(space, keys, last_try, lease);
    if (!ids.empty() || keys.empty()) break;
    last_try = !space_may_come() || changed_.wait_until(lock, give_up) == std::cv_status::timeout;
  }

  const auto loading = [&](EntryId id) { return catalog_.index[id].loading; };
  const auto first_awaited = std::ranges::find_if(ids, loading);
  auto awaited = first_awaited;
  changed_.wait_until(lock, give_up, [&] {
    awaited = std::find_if(awaited, ids.end(), loading);
    return awaited == ids.end();
  });
  // The tier is slow but moving, so the caller should ask again rather than miss.
  if (awaited != first_awaited) ids.erase(awaited, ids.end());

  Traffic& traffic = account_of(space).traffic;
  for (const EntryId id : ids) {
    const Entry& entry = catalog_.index[id];
    if (entry.named && entry.resident) {
      ++traffic.hits;
      traffic.hit_tokens += portion.tokens;
      const uint32_t rest = entry.size - std::min(entry.size, portion.offset);
      traffic.hit_bytes += portion.length > 0 ? std::min(rest, portion.length) : rest;
      if (!dirty_.full()) persist(id);  // a second chance for one that was dropped or turned away
      catalog_.arena.locate(entry.run, entry.size, lease.pieces_);
      lease.add(Status::kOk, entry.size);
    } else if (entry.suspect && !entry.loading) {
      ++traffic.unreadable;
      lease.add(Status::kUnreadable);
    } else {
      ++(entry.stored() ? traffic.late : traffic.misses);
      lease.add(entry.stored() ? Status::kBusy : Status::kMissing);
    }
  }
  if (logs_lookups_) note_failed_read(space, keys, lease.statuses());
  lock.unlock();
  if (portion.length > 0) lease.narrow(portion.offset, portion.length);
  return lease;
}

void Store::claim(Lease& lease, EntryId id, uint32_t size, std::optional<Arena::Run> reserved) {
  if (!lease.claims_) {
    lease.claims_.reset(new Lease::Claims{this, {}});
    ++leases_;
  }
  lease.claims_->list.push_back({id, static_cast<uint32_t>(lease.count()), size, reserved});
  catalog_.pin(id);
  if (!reserved) return;
  reserved_bytes_ += size;
  catalog_.account(id).reserved_bytes += size;
}

void Store::unreserve(const Lease::Claim& claim) {
  reserved_bytes_ -= claim.size;
  catalog_.account(claim.id).reserved_bytes -= claim.size;
}

void Store::release(const Lease::Claims& claims) {
  {
    const Lock lock(mutex_);
    for (const Lease::Claim& claim : claims.list) {
      if (claim.reserved) {
        catalog_.arena.free(*claim.reserved, claim.size);
        unreserve(claim);
      }
      catalog_.unpin(claim.id);
    }
    --leases_;
  }
  changed_.notify_all();
}

void Store::sweep() {
  {
    const Lock lock(mutex_);
    session_pins_.end_expired(clock_());
    session_pins_.remove_dropped();
  }
  for (int stride = 0; stride < 16; ++stride) {
    const Lock lock(mutex_);
    const uint64_t now = clock_();
    const EntryId end = std::min(catalog_.index.end(), next_to_sweep_ + kScanStride);
    for (EntryId id = next_to_sweep_; id < end; ++id) {
      if (catalog_.index[id].stored()) catalog_.expire_if_due(id, now);
    }
    next_to_sweep_ = end < catalog_.index.end() ? end : 1;
    if (next_to_sweep_ == 1) return;
  }
}

}  // namespace ctxmem
