#pragma once

#include <optional>

#include "cache/root_cache.h"
#include "cache/segment_table.h"
#include "cache/tenants.h"
#include "dram/block_records.h"
#include "policy/chains.h"
#include "policy/ghost_cache.h"
#include "policy/leaf_lru.h"

namespace ctxmem {

// Every change of an entry's state, with the index, the arena and the eviction order kept in
// step. It neither locks nor waits: that is the Store's job.
//
// An entry is in the DRAM order while it is resident, awaited by a put or a load, or stands in for
// the refused end of a chain; and in the cold order while it has a cold copy. One that is in
// neither has no parent, and lives on only for its children or pins.
class Catalog final : private Chains::Cache {
 public:
  struct Settings {
    size_t capacity;
    size_t max_entries;
    uint64_t max_name_bytes;
    Chains::Settings retention;
    Tenants::NameIn tenant_of;
    size_t ghost_entries;
    int dram_fd;
  };

  struct Totals {
    std::atomic<uint64_t> pins = 0;  // readers add theirs
    uint64_t trimmed = 0;
    uint64_t held_drops = 0;
    uint64_t prefetches_used = 0;
    uint64_t prefetches_wasted = 0;
    // These two concern the DRAM file, and are read without a lock.
    std::atomic<uint64_t> damaged_in_dram = 0;
    std::atomic<uint64_t> unrecorded = 0;
  };

  // The memory of a purged block, which must be zeroed before it is free.
  struct PurgedRun {
    Arena::Run run;
    uint32_t size;
    RecordTable::Id record;  // in the DRAM file, if it has one
  };

  explicit Catalog(Settings settings);

  bool has_expired(const Entry& entry, uint64_t now_ms) const READS_INDEX {
    if (!index.names.any_expires()) return false;
    const uint64_t ttl_ms = index.label_record(entry).ttl_ms;
    return ttl_ms != 0 && entry.used.ms() + ttl_ms <= now_ms && !index.details(entry).held;
  }
  // Whether it has a cold copy on a tier that answers.
  bool has_cold_copy(const Entry& entry) const READS_INDEX {
    return entry.has_location() && segments.is_online(index.segment_of(entry));
  }
  // Whether a get could have the block.
  bool is_available(const Entry& entry, uint64_t now_ms) const READS_INDEX {
    return entry.stored() && !has_expired(entry, now_ms) &&
           (entry.resident() || has_cold_copy(entry));
  }
  // The fastest tier that has the block, or why none has. `entry` is the key's, and may be blank.
  LookupOutcome outcome_of(const Entry& entry, uint64_t space_stamp, const Key& key,
                           uint64_t now_ms) const READS_INDEX {
    constexpr std::array kByTier{LookupOutcome::kFlash, LookupOutcome::kObject,
                                 LookupOutcome::kPeer};
    if (!entry.stored()) return ghosts.recall(space_stamp, key);
    if (has_expired(entry, now_ms)) return LookupOutcome::kExpired;
    if (entry.resident()) return LookupOutcome::kDram;
    if (!has_cold_copy(entry)) return LookupOutcome::kTierDown;
    return kByTier[static_cast<size_t>(index.tier_of(entry))];
  }

  // Drops a stored block if its time is up.
  bool expire_if_due(EntryId id, uint64_t now_ms) WRITES_INDEX;
  // If the block is available, this counts as a use by that chain. Readers use a UseBatch instead.
  bool use(EntryId id, ChainId chain, uint64_t now_ms) WRITES_INDEX;
  // Moves blocks whose use is recorded to the newest end of the orders that they are in.
  void make_newest(std::span<const EntryId> ids) USES_POLICY;

  Names::Hold hold_names(TenantId tenant, std::string_view space, const Label& label) WRITES_INDEX {
    return index.names.hold(tenant, space, label, tenants[tenant].name_bytes);
  }

  uint64_t origin_overhead_of(const Entry& entry) const READS_INDEX {
    return index.label_record(entry).origin_overhead;
  }
  // An upper bound, since the blocks of one extent that have one origin share its names.
  uint64_t cold_overhead_of(const Entry& entry) const READS_INDEX {
    return kRowOverhead + origin_overhead_of(entry);
  }

  // The key's entry, pinned, and made if need be; kNoEntry if the index is full of what must stay.
  EntryId pin_or_create(const Names::Hold& names, const Key& key) WRITES_INDEX;
  void pin(EntryId id) WRITES_INDEX;
  void unpin(EntryId id) WRITES_INDEX;

  // Hangs a pinned entry below `parent`, unless it has a place already. That protects the chain.
  void attach(EntryId id, EntryId parent) WRITES_INDEX;
  // Keeps an attached entry, after its pins, until it is evicted.
  void keep_as_stand_in(EntryId id) WRITES_INDEX { index.expand(id).stand_in = true; }

  // The calls that evict do a bounded amount of work. If one has failed and this is true, the
  // caller should yield its lock and call again.
  bool was_interrupted() const USES_POLICY { return steps_left_ == 0; }
  // Evicts a block if the index is full. It saves pin_or_create(), which is never interrupted, from
  // doing that.
  bool make_room_for_entry(TenantId tenant) WRITES_INDEX;
  // Evicts as needed. Nothing if all that is left must stay.
  std::optional<Arena::Run> allocate(TenantId tenant, size_t size) WRITES_INDEX;
  // Drops the tenant's blocks until `size` more bytes fit its quota, and so do its entries and
  // names. Also keeps all tenants' names within their limit. False if that cannot be done.
  bool fit_quota(TenantId tenant, size_t size) WRITES_INDEX;
  // Makes a pinned entry that has no payload a stored block.
  void fill(EntryId id, Arena::Run run, uint32_t size, LabelId label, uint64_t now_ms) WRITES_INDEX;
  // Hides the block at once. Transfers that have pinned it finish first.
  void drop(EntryId id, LookupOutcome why) WRITES_INDEX;

  // Puts the block first in line in DRAM, and with `everywhere` on the cold tiers too. It leaves
  // DRAM as soon as it has a cold copy and no children there.
  void demote(EntryId id, bool everywhere) WRITES_INDEX;

  // Takes space for a cold block, and pins it until end_load. False if there is none.
  bool begin_load(EntryId id) WRITES_INDEX;
  void end_load(EntryId id, bool filled) WRITES_INDEX;

  // Each block of a segment needs this after the segment has changed its tier.
  void recount_tier(EntryId id) WRITES_INDEX;

  // Adds a block that has only a cold copy. Requires index.room() > 0, and that the key is absent.
  EntryId add_cold(const Names::Hold& names, const Key& key, EntryId parent, uint32_t size,
                   uint64_t used_ms, const ColdCopy& copy) WRITES_INDEX;
  void set_location(EntryId id, const Location& location, uint8_t codec) WRITES_INDEX;
  void clear_location(EntryId id, LookupOutcome why) WRITES_INDEX;
  // Gives up the cold copy of the leaf least worth keeping. Returns the bytes of segments that this
  // frees, or 0 if every copy must stay.
  uint64_t trim_one() WRITES_INDEX;

  // Adds a block whose payload is complete to the DRAM file. Requires `records`.
  void record(EntryId id, uint32_t checksum) WRITES_INDEX;
  // Writes the block's time of use, and whether it has a cold copy, to its record if it has one.
  void update_record(EntryId id) const READS_INDEX;
  // Makes a pinned entry resident with a block from the DRAM file. It may have a cold copy already.
  void restore(EntryId id, EntryId parent, const BlockRecords::Survivor& block,
               LabelId label) WRITES_INDEX;
  // Takes a restored block that has failed its checksum out of DRAM.
  void discard_damaged(EntryId id) WRITES_INDEX;

  Account& account(EntryId id) USES_POLICY { return tenants[index.tenant_of(id)]; }

  Arena arena;
  // It is null without a DRAM file. Its records change under a WriteLock, except for their stamps.
  const std::unique_ptr<BlockRecords> records;
  Tenants tenants;
  Index index;
  Chains chains;
  GhostCache ghosts;
  SegmentTable segments GUARDED_BY(may::read_index);
  Totals totals;
  // Zeroing takes too long for the lock, so the Eraser does it and frees these.
  std::deque<PurgedRun> purged_runs GUARDED_BY(may::write_index);
  // Counts those, the ones that are being zeroed, and the purged blocks that are still pinned.
  size_t unerased_runs GUARDED_BY(may::use_policy) = 0;

 private:
  void set_priority(const Priority& priority) USES_POLICY override;
  bool has_blocks_of(ChainId chain) const USES_POLICY override;
  size_t entries() const USES_POLICY override { return index.size(); }
  uint32_t tenant_of(std::string_view space) USES_POLICY override {
    return tenants.of_space(space);
  }

  // A step is about the time that it takes to look at one entry.
  static constexpr size_t kStepsPerCall = 2048;
  static constexpr size_t kStepsPerEviction = 8;
  void count_eviction_steps() WRITES_INDEX {
    steps_left_ -= std::min(steps_left_, kStepsPerEviction);
  }

  bool must_await_pins(EntryId id) WRITES_INDEX;
  void touch_in_dram(EntryId id) WRITES_INDEX;
  BlockRecords::Ids record_ids(EntryId id) const READS_INDEX;
  EntryId cold_victim(TenantId tenant, bool own_put) WRITES_INDEX;
  EntryId dram_victim(TenantId tenant, bool own_put) WRITES_INDEX;
  EntryId spare_partly_read(TenantId tenant, EntryId victim) WRITES_INDEX;
  bool evict_one(TenantId taker) WRITES_INDEX;
  bool free_an_entry(TenantId taker, uint64_t Usage::* use) WRITES_INDEX;
  void evict(EntryId id) WRITES_INDEX;
  void remember_ghost(EntryId id, LookupOutcome why) WRITES_INDEX;
  // Called with -1 before a change of where the block lies, and with 1 after it.
  void charge(EntryId id, int sign) WRITES_INDEX;
  void unname(EntryId id) WRITES_INDEX;
  void evict_demoted(EntryId id) WRITES_INDEX;
  void free_run(EntryId id) WRITES_INDEX;
  void leave_dram(EntryId id) WRITES_INDEX;
  void count_location(const Entry& entry, int sign) WRITES_INDEX;
  void detach_if_unordered(EntryId id) WRITES_INDEX;
  void collect(EntryId id) WRITES_INDEX;

  uint64_t max_name_bytes_;
  size_t steps_left_ = kStepsPerCall;
  LeafLru dram_{index, Order::kDram};
  LeafLru cold_{index, Order::kCold};
  RootCache roots_{index};
};

}  // namespace ctxmem
