// The Store's settings, its leases, and expiry.
#include "store/store.h"

#include <malloc.h>

#include <algorithm>

namespace ctxmem {
namespace {

// A sweep looks at this many entries, or at that share of the index if it is more.
constexpr EntryId kLeastSwept = 1 << 18;
constexpr EntryId kSweepsPerPass = 256;
// For what a purge has left when it stopped waiting.
constexpr Millis kErasureTime{500};

}  // namespace

Store::Store(const Settings& settings, Clock clock)
    : core_({settings.capacity, settings.max_blocks, settings.max_name_bytes, settings.retention,
             settings.tenant_of, settings.ghost_entries, settings.dram_fd},
            settings.pin_quota, std::move(clock)),
      max_blocks_(settings.max_blocks),
      prefetch_on_lookup_(settings.prefetch_on_lookup),
      verify_duplicates_(settings.verify_duplicates),
      logs_lookups_(settings.ghost_entries > 0),
      ttl_ms_(settings.ttl_ms) {
  // glibc merges the small chunks in its fast bins all at once, which after a large purge took
  // over 10 ms under the lock. Without those bins it merges each chunk as it is freed.
  mallopt(M_MXFAST, 0);
}

void Store::allow(const std::map<std::string, Allowance>& tenants) {
  const PolicyLock lock(core_.lock);
  catalog_.tenants.allow(tenants);
}

void Store::set_open(bool open) {
  const PolicyLock lock(core_.lock);
  open_ = open;
}

void Store::restore_policy(std::string_view snapshot) {
  if (const auto decoded = PolicySnapshot::decode(snapshot)) {
    catalog_.chains.restore(core_.lock, *decoded);
  }
}

bool Store::space_may_come() const {
  return leases_ > 0 || core_.loads.busy() || core_.dirty.moving() || catalog_.unerased_runs > 0;
}

Lease::Claims& Store::claims_of(Lease& lease) {
  if (!lease.claims_) {
    lease.claims_.reset(new Lease::Claims{this, {}, {}});
    ++leases_;
  }
  return *lease.claims_;
}

void Store::count_reserved(const Lease::Allocation& allocation, int sign) {
  reserved_bytes_ += sign * int64_t{allocation.size};
  catalog_.account(allocation.id).reserved_bytes += sign * int64_t{allocation.size};
}

// As a rule nothing waits for a get's blocks, and then a ReadLock is enough.
void Store::release(const Lease::Claims& claims) {
  std::vector<EntryId> awaited;
  {
    ReadLock lock(core_.lock);
    for (const EntryId id : claims.pinned) {
      const Entry& entry = catalog_.index[id];
      const EntryDetails& details = catalog_.index.details(entry);
      // A block that is not in DRAM gives up its details with its last pin.
      if (!details.unpin_awaited && entry.resident()) {
        details.pins.unpin();
      } else if (!details.pins.unpin_unless_last()) {
        awaited.push_back(id);
      }
      lock.yield();
    }
    catalog_.totals.pins -= claims.pinned.size() - awaited.size();
    if (awaited.empty() && claims.reserved.empty()) {
      // Requests that wait for space give up once no lease is left that could return any.
      if (--leases_ == 0) core_.changed.notify_all();
      return;
    }
  }
  {
    WriteLock lock(core_.lock);
    for (const EntryId id : awaited) {
      catalog_.unpin(id);
      lock.step();
    }
    for (const Lease::Allocation& allocation : claims.reserved) {
      catalog_.arena.free(allocation.run, allocation.size);
      count_reserved(allocation, -1);
      catalog_.unpin(allocation.id);
      lock.step();
    }
    --leases_;
  }
  core_.changed.notify_all();
}

// An id may have become another block's since a reader saw it, which is then checked in its place.
void Store::expire(std::span<const EntryId> ids) {
  if (ids.empty()) return;
  WriteLock lock(core_.lock);
  for (const EntryId id : ids) {
    catalog_.expire_if_due(id, core_.clock());
    lock.step();
  }
}

void Store::sweep() {
  const uint64_t now = core_.clock();
  EntryId end = 0;
  {
    WriteLock lock(core_.lock);
    core_.session_pins.end_expired(lock, now);
    core_.session_pins.remove_dropped(lock);
    core_.eraser.erase_all(lock, Steady::now() + kErasureTime);
    if (catalog_.index.names.any_expires()) end = catalog_.index.end();
  }
  const EntryId first = next_to_sweep_;
  const EntryId last = std::min(end, first + std::max(kLeastSwept, end / kSweepsPerPass));
  next_to_sweep_ = last < end ? last : 1;
  core_.change_where(
      first, last, [&](const Entry& entry) READS_INDEX { return catalog_.has_expired(entry, now); },
      [&](EntryId id) WRITES_INDEX { catalog_.expire_if_due(id, now); });
}

}  // namespace ctxmem
