#pragma once

#include <optional>
#include <unordered_map>

#include "cache/tenants.h"
#include "policy/chains.h"
#include "policy/ghost_cache.h"
#include "policy/leaf_lru.h"

namespace ctxmem {

// Every change of an entry's state, with the index, the arena and the eviction order kept in
// step. Not thread-safe, and it never waits: that is the Store's job.
//
// An entry is in the DRAM order while it is resident, awaited by a put or a load, or stands in for
// the refused end of a chain; and in the cold order while it has a cold copy. One that is in
// neither has no parent, and lives on only for its children or pins.
class Catalog {
 public:
  struct Totals {
    uint64_t pins = 0;
    uint64_t trimmed = 0;
    uint64_t held_drops = 0;
    uint64_t prefetches_used = 0;
    uint64_t prefetches_wasted = 0;
  };

  // A file of a cold tier, and the blocks whose cold copy is in it.
  struct Segment {
    uint64_t serial = 0;  // grows with time
    Tier tier = Tier::kFlash;
    bool online = true;
    uint64_t blocks = 0;
    uint64_t bytes = 0;
    uint64_t stored_bytes = 0;
    uint64_t overhead = 0;
  };

  Catalog(size_t capacity, size_t max_entries, uint64_t max_name_bytes, Chains::Settings retention,
          Tenants::NameIn tenant_of, size_t ghost_entries);

  // Whether the block can be had. If it has expired it is dropped.
  bool available(EntryId id, uint64_t now_ms) {
    if (!index[id].stored() || expire_if_due(id, now_ms)) return false;
    return index[id].resident || has_cold_copy(id);
  }

  // The same, and if so it counts as a use by that chain.
  bool use(EntryId id, ChainId chain, uint64_t now_ms) {
    if (!available(id, now_ms)) return false;
    Entry& entry = index[id];
    entry.used_ms = now_ms;
    entry.chain = chain;
    entry.reused = entry.promising = true;
    if (entry.resident) dram_.touch(id);
    if (entry.cold.member) cold_.touch(id);
    return true;
  }

  // The fastest tier that has an available block.
  LookupOutcome place_of(EntryId id) const {
    constexpr std::array kByTier{LookupOutcome::kFlash, LookupOutcome::kObject,
                                 LookupOutcome::kPeer};
    if (index[id].resident) return LookupOutcome::kDram;
    return kByTier[static_cast<size_t>(segments.at(index[id].location.segment).tier)];
  }

  // `id` is the key's entry, if it has one, and `stamp` its namespace's.
  LookupOutcome outcome_of(EntryId id, uint64_t stamp, const Key& key, uint64_t now_ms) {
    if (available(id, now_ms)) return place_of(id);
    return index[id].stored() ? LookupOutcome::kTierDown : ghosts.recall(stamp, key);
  }

  // On a tier that answers.
  bool has_cold_copy(EntryId id) const {
    return index[id].cold.member && segments.at(index[id].location.segment).online;
  }

  bool is_on_peer(EntryId id) const {
    return index[id].cold.member && segments.at(index[id].location.segment).tier == Tier::kPeer;
  }

  bool expire_if_due(EntryId id, uint64_t now_ms) {
    const uint64_t ttl_ms = index.labels[index[id].label].ttl_ms;
    if (ttl_ms == 0 || now_ms - index[id].used_ms < ttl_ms || index[id].held) return false;
    ++account(id).traffic.expired;
    drop(id, LookupOutcome::kExpired);
    return true;
  }

  // These keep a name while a batch is worked on. It is charged to the tenant for as long as any
  // entry has it.
  Interner<std::string>::Hold hold_space(TenantId tenant, std::string_view space) {
    return {index.spaces, std::string(space), &tenants[tenant].name_bytes, name_cost(space.size())};
  }
  Interner<TenantLabel>::Hold hold_label(TenantId tenant, const Label& label) {
    return {index.labels,
            {label, tenant},
            &tenants[tenant].name_bytes,
            name_cost(label.session.size())};
  }
  // A short name counts as a part of its entries.
  static uint64_t name_cost(size_t bytes) { return bytes - std::min<size_t>(bytes, 64); }

  uint64_t origin_overhead_of(const Entry& entry) const {
    const Label& label = index.labels[entry.label];
    return origin_overhead(index.spaces[entry.space].size() + label.session.size() +
                           label.salt.size());
  }
  // At most: the blocks of one extent that have one origin share its names.
  uint64_t cold_overhead_of(const Entry& entry) const {
    return kRowOverhead + origin_overhead_of(entry);
  }

  // The key's entry, pinned, and made if need be; kNoEntry if the index is full of what must stay.
  EntryId pin_or_create(TenantId tenant, SpaceId space, const Key& key, LabelId label);
  void pin(EntryId id);
  void unpin(EntryId id);

  // Hangs a pinned entry below `parent`, unless it has a place already. That protects the chain.
  void attach(EntryId id, EntryId parent);
  // Keeps an attached entry, after its pins, until it is evicted.
  void keep_as_stand_in(EntryId id) { index[id].stand_in = true; }

  // Evicts as needed. Nothing if all that is left must stay.
  std::optional<Arena::Run> allocate(TenantId tenant, size_t size);
  // Drops the tenant's blocks until `size` more bytes fit its quota, and so do its entries and
  // names. Also keeps all tenants' names within their limit. False if that cannot be done.
  bool fit_quota(TenantId tenant, size_t size);
  void fill(EntryId id, Arena::Run run, uint32_t size, LabelId label, uint64_t now_ms);
  // Hides the block at once. Transfers that have pinned it finish first.
  void drop(EntryId id, LookupOutcome why);

  // Puts the block first in line in DRAM, and with `everywhere` on the cold tiers too. It leaves
  // DRAM as soon as it has a cold copy and no children there.
  void demote(EntryId id, bool everywhere);

  // Takes space for a cold block, and pins it until end_load. False if there is none.
  bool begin_load(EntryId id);
  void end_load(EntryId id, bool filled);
  // Counts a prefetched block as used, or as wasted.
  void settle_prefetch(EntryId id, bool used);

  void set_location(EntryId id, const Location& location, uint8_t codec);
  void clear_location(EntryId id, LookupOutcome why);
  // Gives up the cold copies of the leaves least worth keeping. It stops at that many bytes of
  // segments, or blocks, and returns the blocks.
  uint64_t trim(uint64_t stored_bytes, uint64_t max_blocks);

  Account& account(EntryId id) { return tenants[index[id].tenant]; }
  const Totals& totals() const { return totals_; }

  Arena arena;
  Tenants tenants;
  Index index;
  Chains chains;
  GhostCache ghosts;
  std::unordered_map<SegmentId, Segment> segments;

 private:
  EntryId root_of(EntryId id) const;
  EntryId cold_victim(TenantId tenant, bool own_put);
  EntryId dram_victim(TenantId tenant, bool own_put);
  bool evict_one(TenantId taker);
  bool free_an_entry(TenantId taker, uint64_t Usage::* use);
  void evict(EntryId id);
  void remember_ghost(EntryId id, LookupOutcome why);
  // Called with -1 before a change of where the block lies, and with 1 after it.
  void charge(EntryId id, int sign);
  void shed(EntryId id);
  void leave_dram(EntryId id);
  void count_location(const Entry& entry, int sign);
  void detach_if_unordered(EntryId id);
  void collect(EntryId id);

  uint64_t max_name_bytes_;
  LeafLru dram_{index, &Entry::dram};
  LeafLru cold_{index, &Entry::cold};
  Totals totals_;
  // The root above the entry attached last, if known, so that a chain is walked only once.
  struct {
    EntryId of = kNoEntry;
    EntryId root = kNoEntry;
  } known_;
};

}  // namespace ctxmem
