// The Store's read path. Blocks are pinned under the ReadLock up to the first that is not in DRAM;
// that one and the rest take the WriteLock, since a load needs space.
#include "base/hash.h"
#include "store/store.h"

namespace ctxmem {
namespace {

// While DRAM is crowded, a get of spans loads at most this share of it, since what it evicts must
// be loaded again. The blocks that make room for each other may take the second share.
constexpr size_t kCrowdedLoadDivisor = 32;
constexpr size_t kRecycledDivisor = 4;

}  // namespace

// A get under way.
struct Store::Get {
  std::string_view space;
  Keys keys;
  const Portion& portion;
  Lease& lease;
  UseBatch uses;

  std::optional<ChainId> first_chain{};  // of the first stored block
  size_t stored = 0;                     // among all the keys
  // The pinned blocks' chains, each with the number of blocks in its run that are read to their
  // end. Only those count as fetched, so a chain stays protected between its layers.
  std::vector<std::pair<ChainId, size_t>> runs{};
  // Made for a get that no lookup has announced. Otherwise blocks stay with their chains.
  ChainId own_chain = kNoChain;

  std::vector<EntryId> expired{};
  std::vector<EntryId> unwritten{};
  uint64_t hits = 0;
  uint64_t hit_bytes = 0;
  uint64_t prefetches_used = 0;
};

void Store::add_hit(Get& get, Arena::Run run, uint32_t size) {
  ++get.hits;
  get.hit_bytes += get.portion.bytes_of(size);
  catalog_.arena.locate(run, size, get.lease.pieces_);
  get.lease.add(Status::kOk, size);
}

// The loop runs for each key of each get, where any call shows in the time.
[[gnu::flatten]] void Store::pin_resident(Get& get) {
  const uint64_t now = core_.clock();
  std::vector<EntryId> pinned;
  pinned.reserve(get.keys.size());
  ReadLock lock(core_.lock);
  claims_of(get.lease).pinned.swap(pinned);
  const auto visit = [&](size_t i, EntryId id) READS_INDEX {
    Entry& entry = catalog_.index[id];
    if (entry.stored()) {
      ++get.stored;
      if (!get.first_chain) get.first_chain = entry.chain;
    }
    if (get.lease.count() < i) return true;  // behind a cold block, entries are only counted
    if (!catalog_.is_available(entry, now)) {
      if (entry.stored() && catalog_.has_expired(entry, now)) get.expired.push_back(id);
      get.lease.add(Status::kMissing);
    } else if (entry.resident()) {
      const EntryDetails& details = catalog_.index.details(entry);
      const uint32_t size = catalog_.index.size_of(entry);
      details.pins.pin();
      get.lease.claims_->pinned.push_back(id);
      get.uses.add(id, entry, now);
      get.prefetches_used += details.pins.take_prefetched() ? 1 : 0;
      const ChainId chain = entry.chain;
      if (get.runs.empty() || get.runs.back().first != chain) get.runs.emplace_back(chain, 0);
      const bool partly = get.portion.ends_before(size);
      details.pins.set_partly_read(partly);
      get.runs.back().second += partly ? 0 : 1;
      const bool awaits_row = details.expects_row && !entry.has_location();
      if (core_.dirty.enabled() && !details.dirty && !catalog_.has_cold_copy(entry) &&
          !awaits_row && !core_.dirty.full()) {
        get.unwritten.push_back(id);
      }
      add_hit(get, details.run, size);
    }
    return true;
  };
  find_each(lock, get.uses, get.space, get.keys, visit, true);
  catalog_.totals.pins += get.hits;
}

// Tells the policy and the tenant's account what pin_resident() has done. Returns the tenant's log.
LookupLog& Store::report_get(Get& get) {
  const auto announced = [&] {
    const PolicyLock lock(core_.lock);
    return catalog_.chains.is_being_served(*get.first_chain, core_.clock());
  };
  if (get.first_chain && !announced()) {
    const Chains::Request request = catalog_.chains.recognise(get.space, get.keys);
    {
      const PolicyLock lock(core_.lock);
      get.own_chain = catalog_.chains.ask(request, true, core_.clock());
      catalog_.chains.answered(get.own_chain, get.stored, {});
    }
    size_t fetched = 0;
    for (const auto& [chain, blocks] : get.runs) fetched += blocks;
    get.runs.assign(get.hits > 0 ? 1 : 0, {get.own_chain, fetched});
    ReadLock lock(core_.lock);
    for (const EntryId id : get.lease.claims_->pinned) {
      catalog_.index[id].chain.update(get.own_chain);
      lock.yield();
    }
  }
  PolicyLock lock(core_.lock);
  get.uses.apply(lock);
  for (const auto& [chain, blocks] : get.runs) {
    catalog_.chains.fetched(chain, blocks);
    lock.step();
  }
  Account& account = account_of(get.space);
  if (!catalog_.segments.empty()) account.layered_reads.note_get(core_.clock());
  account.traffic.misses += get.lease.count() - get.hits;
  account.traffic.count_hits(std::exchange(get.hits, 0), std::exchange(get.hit_bytes, 0),
                             get.portion.tokens);
  catalog_.totals.prefetches_used += get.prefetches_used;
  return account.lookup_log;
}

// A block that write-behind had to give up on gets a second chance when it is read.
void Store::persist_again(std::span<const EntryId> pinned) {
  if (pinned.empty()) return;
  WriteLock lock(core_.lock);
  for (const EntryId id : pinned) {
    if (catalog_.index[id].named() && !core_.dirty.full()) core_.persist(id);
    lock.step();
  }
}

// Pins the get's remaining blocks from the front, and asks for the cold ones, until one finds no
// room. Returns their entries, with kNoEntry for a miss.
std::vector<EntryId> Store::pin_or_load(WriteLock& lock, Get& get, bool last_try) {
  const uint64_t now = core_.clock();
  const Index& index = catalog_.index;
  const size_t capacity = catalog_.arena.capacity();
  Account& account = account_of(get.space);
  const Keys keys = get.keys.subspan(get.lease.count());
  std::vector<EntryId> ids;
  Index::IdGroup group{};
  std::optional<SpaceId> space;
  for (size_t i = 0, loaded_bytes = 0; i < keys.size(); ++i) {
    lock.step();
    if (i % Index::kGroup == 0) {
      space = index.names.find_space(get.space);
      group = index.find_group(space, keys.subspan(i));
    }
    // The lock may have been yielded since the search, and then even a namespace may have changed.
    EntryId id = group[i % Index::kGroup];
    if (!space || !index.is_named(index[id], *space, keys[i]) ||
        index.space_of(index[id]) != get.space) {
      id = index.find(get.space, keys[i]);
    }
    const Entry& entry = index[id];
    const bool cold = !entry.resident();
    const uint32_t size = index.size_of(entry);
    const bool partly = get.portion.ends_before(size);
    if (cold && partly && account.layered_reads.crowded() &&
        loaded_bytes > capacity / kCrowdedLoadDivisor) {
      break;
    }
    // A get that goes on where its last request stopped has announced only its first block.
    const bool keeps_chain =
        get.own_chain == kNoChain && catalog_.chains.is_being_served(entry.chain, now);
    const ChainId chain = keeps_chain                 ? ChainId{entry.chain}
                          : get.own_chain != kNoChain ? get.own_chain
                                                      : get.first_chain.value_or(entry.chain);
    if (!catalog_.use(id, chain, now)) {
      ids.push_back(kNoEntry);
      continue;
    }
    catalog_.pin(id);
    if (cold && !core_.loads.demand(lock, id) && !last_try) {
      catalog_.unpin(id);
      break;
    }
    if (cold) {
      ++account.traffic.cold_hits;
      loaded_bytes += size;
      if (partly && get.keys.size() * size > capacity) account.layered_reads.note_crowding();
      account.layered_reads.note_loaded(id, size, capacity / kRecycledDivisor);
      get.lease.crowded_ |= partly && account.layered_reads.crowded();
    }
    index.details(entry).pins.set_partly_read(partly);
    catalog_.totals.prefetches_used += index.details(entry).pins.take_prefetched() ? 1 : 0;
    claims_of(get.lease).pinned.push_back(id);
    catalog_.chains.fetched(chain, partly ? 0 : 1);
    ids.push_back(id);
  }
  core_.wake_tier_readers();
  return ids;
}

void Store::read_cold(Get& get, Millis timeout) {
  const auto give_up = Steady::now() + timeout;
  catalog_.chains.learn_if_due(core_.lock);
  // A get that waits for space holds no lease, so that it does not wait for itself.
  if (get.lease.claims_->pinned.empty()) get.lease.claims_.reset();
  WriteLock lock(core_.lock);
  std::vector<EntryId> ids;
  for (bool last_try = false;;) {
    ids = pin_or_load(lock, get, last_try);
    if (!ids.empty() || get.lease.count() > 0) break;
    last_try =
        !space_may_come() || core_.changed.wait_until(lock, give_up) == std::cv_status::timeout;
  }

  const auto loading = [&](EntryId id) READS_INDEX { return catalog_.index.details(id).loading; };
  const auto first_awaited = std::ranges::find_if(ids, loading);
  auto awaited = first_awaited;
  core_.changed.wait_until(lock, give_up, [&] {
    awaited = std::find_if(awaited, ids.end(), loading);
    return awaited == ids.end();
  });
  // The tier is slow but moving, so the caller should ask again rather than miss.
  if (awaited != first_awaited) ids.erase(awaited, ids.end());

  Traffic& traffic = account_of(get.space).traffic;
  for (const EntryId id : ids) {
    const Entry& entry = catalog_.index[id];
    if (entry.named() && entry.resident()) {
      if (!core_.dirty.full() && !catalog_.index.details(entry).expects_row) core_.persist(id);
      add_hit(get, catalog_.index.details(entry).run, catalog_.index.size_of(entry));
    } else if (entry.suspect() && !catalog_.index.details(entry).loading) {
      ++traffic.unreadable;
      get.lease.add(Status::kUnreadable);
    } else {
      ++(entry.stored() ? traffic.late : traffic.misses);
      get.lease.add(entry.stored() ? Status::kBusy : Status::kMissing);
    }
    lock.step();
  }
  traffic.count_hits(get.hits, get.hit_bytes, get.portion.tokens);
}

// A record never changes, and no two have the same serial and offset. A peer's copies have neither.
std::vector<uint64_t> Store::versions(std::string_view space, Keys keys) {
  std::vector<uint64_t> versions(keys.size());
  const uint64_t now = core_.clock();
  UseBatch none(catalog_);
  ReadLock lock(core_.lock);
  find_each(lock, none, space, keys, [&](size_t i, EntryId id) READS_INDEX {
    Entry& entry = catalog_.index[id];
    const ColdCopy copy = catalog_.index.cold_copy(entry);
    if (!catalog_.is_available(entry, now) || !entry.has_location() || copy.tier == Tier::kPeer) {
      return true;
    }
    entry.used.set_ms(std::max(now, entry.used.ms()));
    const uint64_t serial = catalog_.segments.at(copy.location.segment).serial;
    versions[i] =
        fold_multiply(serial ^ version_seeds_[0], copy.location.offset ^ version_seeds_[1]) | 1;
    return true;
  });
  return versions;
}

Lease Store::read(std::string_view space, Keys keys, Millis timeout, const Portion& portion) {
  recovery_.verify(space, keys);
  Lease lease;
  lease.expect(keys.size());
  Get get{space, keys, portion, lease, UseBatch(catalog_)};
  pin_resident(get);
  LookupLog& log = report_get(get);
  expire(get.expired);
  persist_again(get.unwritten);
  if (lease.count() < keys.size()) read_cold(get, timeout);
  if (lease.claims_ && lease.claims_->pinned.empty()) lease.claims_.reset();
  if (logs_lookups_) log_failed_read(log, space, keys, lease.statuses());
  if (portion.length > 0) lease.narrow(portion);
  return lease;
}

}  // namespace ctxmem
