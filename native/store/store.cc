#include "store/store.h"

#include <algorithm>
#include <thread>

namespace ctxmem {
namespace {

// Entries that a pass over the index visits before it lets others have the lock.
constexpr EntryId kScanStride = 16384;

// A pin for the length of a scope, under the store's lock.
class ScopedPin {
 public:
  ScopedPin(Catalog& catalog, EntryId pinned) : catalog_(catalog), id_(pinned) {}
  ScopedPin(const ScopedPin&) = delete;
  ScopedPin& operator=(const ScopedPin&) = delete;
  ~ScopedPin() { reset(kNoEntry); }

  EntryId id() const { return id_; }
  void reset(EntryId pinned) {
    if (id_ != kNoEntry) catalog_.unpin(id_);
    id_ = pinned;
  }

 private:
  Catalog& catalog_;
  EntryId id_;
};

}  // namespace

void Lease::add(Status status, uint32_t size) {
  statuses_.push_back(status);
  sizes_.push_back(size);
  first_piece_.push_back(pieces_.size());
}

void Lease::Release::operator()(Claims* claims) const {
  const std::unique_ptr<Claims> owned(claims);
  owned->store->release(*owned);
}

Store::Store(const Settings& settings, Clock clock)
    : clock_(std::move(clock)), catalog_(settings.capacity, settings.max_blocks) {}

std::vector<EntryId> Store::find_all(std::string_view space, Keys keys) const {
  std::vector<EntryId> ids(keys.size(), kNoEntry);
  if (const auto known = catalog_.index.spaces.find(space)) {
    catalog_.index.find_all(*known, keys, ids.data());
  }
  return ids;
}

size_t Store::lookup(std::string_view space, Keys keys) {
  // In strides, so that an early miss is cheap and entries are used while they are in the cache.
  constexpr size_t kStride = 256;
  const Lock lock(mutex_);
  const uint64_t now = clock_();
  size_t found = 0;
  for (size_t first = 0; found == first && first < keys.size(); first += kStride) {
    const Keys stride = keys.subspan(first, std::min(kStride, keys.size() - first));
    for (const EntryId id : find_all(space, stride)) {
      if (!catalog_.use(id, now)) break;
      ++found;
    }
  }
  traffic_.looked_up += keys.size();
  traffic_.lookup_hits += found;
  return found;
}

std::vector<Status> Store::exists(std::string_view space, Keys keys) {
  std::vector<Status> statuses;
  statuses.reserve(keys.size());
  const Lock lock(mutex_);
  const uint64_t now = clock_();
  for (const EntryId id : find_all(space, keys)) {
    const bool found = catalog_.use(id, now);
    statuses.push_back(found ? Status::kOk : Status::kMissing);
    traffic_.lookup_hits += found ? 1 : 0;
  }
  traffic_.looked_up += keys.size();
  return statuses;
}

Lease Store::read(std::string_view space, Keys keys) {
  Lease lease;
  const Lock lock(mutex_);
  const uint64_t now = clock_();
  for (const EntryId id : find_all(space, keys)) {
    if (!catalog_.use(id, now)) {
      ++traffic_.misses;
      lease.add(Status::kMissing);
      continue;
    }
    const Entry& entry = catalog_.index[id];
    ++traffic_.hits;
    claim(lease, id, entry.size, std::nullopt);
    catalog_.arena.locate(entry.run, entry.size, lease.pieces_);
    lease.add(Status::kOk, entry.size);
  }
  return lease;
}

Reservation Store::reserve(const Put& put, Millis patience) {
  const auto give_up = Steady::now() + patience;
  Reservation reservation;
  reservation.label_ = put.label;
  Lock lock(mutex_);
  // A waiter holds nothing, so waiters cannot block each other.
  for (bool last_try = false;;) {
    reserve_some(put, last_try, reservation);
    if (reservation.count() > 0 || put.keys.empty()) return reservation;
    last_try = released_.wait_until(lock, give_up) == std::cv_status::timeout;
  }
}

// Takes blocks from the front of the put until one finds no room.
void Store::reserve_some(const Put& put, bool last_try, Reservation& out) {
  Index& index = catalog_.index;
  const Interner<std::string>::Hold space(index.spaces, std::string(put.space));
  std::optional<Interner<Label>::Hold> label(std::in_place, index.labels, put.label);
  const auto pin = [&](const Key& key) {
    return catalog_.pin_or_create(space.id(), key, label->id());
  };
  const uint64_t now = clock_();
  ScopedPin parent(catalog_, put.chain && put.parent ? pin(*put.parent) : kNoEntry);
  if (parent.id() != kNoEntry && out.label_.salt.empty()) {
    out.label_.salt = index.labels[index[parent.id()].label].salt;
    label.emplace(index.labels, out.label_);  // the next put may inherit it before we commit
  }

  for (size_t i = 0; i < put.keys.size(); ++i) {
    const uint32_t size = put.sizes[i];
    if (Arena::footprint(size) > catalog_.arena.capacity()) {
      ++traffic_.refused;
      out.add(Status::kTooLarge);
      continue;
    }
    const bool duplicate = catalog_.use(index.find(space.id(), put.keys[i]), now);
    const ScopedPin block(catalog_, pin(put.keys[i]));
    if (block.id() != kNoEntry) catalog_.attach(block.id(), parent.id());
    if (duplicate) {
      ++traffic_.duplicates;
      out.add(Status::kOk);
    } else if (const auto run = block.id() != kNoEntry ? catalog_.allocate(size) : std::nullopt) {
      claim(out, block.id(), size, run);
      catalog_.arena.locate(*run, size, out.pieces_);
      out.add(Status::kWanted, size);
    } else {
      if (i > 0 || (leases_ > 0 && !last_try)) return;
      break;
    }
    if (put.chain) {
      catalog_.pin(block.id());
      parent.reset(block.id());
    }
  }
  if (out.count() > 0 || put.keys.empty()) return;
  refuse(put, leases_ > 0 ? Status::kBusy : Status::kFull, out);
  if (parent.id() == kNoEntry) return;

  // The chain's next put names our last key as its parent. Were that key unknown, the rest would
  // look like a new chain, and evict this one's head to store a tail that no lookup can reach.
  ScopedPin end(catalog_, pin(put.keys.back()));
  if (const EntryId above = index[parent.id()].parent; end.id() == kNoEntry && above != kNoEntry) {
    // The index is full, so the chain's last entry makes way.
    catalog_.pin(above);
    parent.reset(above);
    end.reset(pin(put.keys.back()));
  }
  if (end.id() != kNoEntry && !index[end.id()].dram.member) {
    catalog_.attach(end.id(), parent.id());
    catalog_.keep_as_stand_in(end.id());
  }
}

void Store::refuse(const Put& put, Status why, Reservation& out) {
  traffic_.refused += put.keys.size();
  while (out.count() < put.keys.size()) out.add(why);
}

void Store::commit(Reservation& reservation) {
  if (!reservation.claims_) return;
  {
    const Lock lock(mutex_);
    const uint64_t now = clock_();
    const Interner<Label>::Hold label(catalog_.index.labels, reservation.label_);
    for (Lease::Claim& claim : reservation.claims_->list) {
      const Entry& entry = catalog_.index[claim.id];
      reservation.statuses_[claim.block] = entry.named ? Status::kOk : Status::kBusy;
      if (!entry.named || entry.resident) {
        ++(entry.named ? traffic_.duplicates : traffic_.refused);
        continue;
      }
      catalog_.fill(claim.id, *std::exchange(claim.reserved, {}), claim.size, label.id(), now);
      reserved_bytes_ -= claim.size;
      ++traffic_.stored;
    }
  }
  reservation.claims_.reset();
}

void Store::claim(Lease& lease, EntryId id, uint32_t size, std::optional<Arena::Run> reserved) {
  if (!lease.claims_) {
    lease.claims_.reset(new Lease::Claims{this, {}});
    ++leases_;
  }
  lease.claims_->list.push_back({id, static_cast<uint32_t>(lease.count()), size, reserved});
  catalog_.pin(id);
  if (reserved) reserved_bytes_ += size;
}

void Store::release(const Lease::Claims& claims) {
  {
    const Lock lock(mutex_);
    for (const Lease::Claim& claim : claims.list) {
      if (claim.reserved) {
        catalog_.arena.free(*claim.reserved, claim.size);
        reserved_bytes_ -= claim.size;
      }
      catalog_.unpin(claim.id);
    }
    --leases_;
  }
  released_.notify_all();
}

void Store::sweep() {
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

template <typename Visit>
void Store::scan(Visit visit) {
  for (EntryId id = 1;; std::this_thread::yield()) {
    const Lock lock(mutex_);
    const uint64_t now = clock_();
    if (id >= catalog_.index.end()) return;
    for (const EntryId end = std::min(catalog_.index.end(), id + kScanStride); id < end; ++id) {
      if (catalog_.index[id].stored() && !catalog_.expire_if_due(id, now)) visit(id);
    }
  }
}

std::vector<Store::Group> Store::groups() {
  std::map<std::pair<std::string, Label>, Group> groups;
  Group* group = nullptr;  // neighbours mostly share one
  scan([&](EntryId id) {
    const Entry& entry = catalog_.index[id];
    const std::string& space = catalog_.index.spaces[entry.space];
    const Label& label = catalog_.index.labels[entry.label];
    if (group == nullptr || group->space != space || group->label != label) {
      group = &groups.try_emplace({space, label}, Group{space, label}).first->second;
    }
    ++group->blocks;
    group->bytes += entry.size;
  });
  std::vector<Group> list;
  list.reserve(groups.size());
  for (auto& named : groups) list.push_back(std::move(named.second));
  return list;
}

Store::Counters Store::counters() {
  const Lock lock(mutex_);
  const Catalog::Totals& totals = catalog_.totals();
  return {
      {"dram_blocks", totals.blocks},
      {"dram_bytes", totals.bytes},
      {"dram_capacity_bytes", catalog_.arena.capacity()},
      {"dram_free_bytes", catalog_.arena.free_bytes()},
      {"dram_reserved_bytes", reserved_bytes_},
      {"pins", totals.pins},
      {"index_entries", catalog_.index.size()},
      {"evicted_blocks_total", totals.evicted},
      {"expired_blocks_total", totals.expired},
      {"lookup_blocks_total", traffic_.looked_up},
      {"lookup_hit_blocks_total", traffic_.lookup_hits},
      {"get_hit_blocks_total", traffic_.hits},
      {"get_missed_blocks_total", traffic_.misses},
      {"put_stored_blocks_total", traffic_.stored},
      {"put_duplicate_blocks_total", traffic_.duplicates},
      {"put_refused_blocks_total", traffic_.refused},
  };
}

}  // namespace ctxmem
