#pragma once

#include <map>

#include "cache/use_batch.h"
#include "index/entry_ref.h"
#include "store/lease.h"
#include "store/recovery.h"
#include "store/tier_port.h"

namespace ctxmem {

// The block cache, as clients see it; cold tiers see it through its TierPort.
//
// It is thread-safe. Lookups and gets of resident blocks share a ReadLock. Work that grows
// with the store takes its exclusive lock in steps, and no lock is held while bytes move.
class Store {
 public:
  struct Settings {
    size_t capacity = 0;
    size_t max_blocks = 50'000'000;
    bool prefetch_on_lookup = true;
    Chains::Settings retention = {};
    uint64_t ttl_ms = 0;  // for puts that give none; 0: for ever
    uint64_t pin_quota = 0;
    Tenants::NameIn tenant_of = [](std::string_view) { return std::string_view(); };
    size_t ghost_entries = 0;  // with none, it keeps no lookup log either
    uint64_t max_name_bytes = UINT64_MAX;
    // Whether a put of a block that has only a cold copy loads that copy before it says ok.
    bool verify_duplicates = true;
    int dram_fd = -1;  // a file in which DRAM outlives the process; see ArenaFile and Recovery
  };
  using Clock = StoreCore::Clock;
  using Counters = std::map<std::string, uint64_t>;

  // What a query for presence is about, and what it does to the blocks that it finds.
  enum class Query : uint8_t {
    kPrefix,   // uses the leading run of hits, and may give up soon after the first miss
    kChain,    // the same, but reports on every key, since other nodes may have the missing ones
    kStriped,  // as kChain, but uses every hit, since other nodes may have the keys before it
    kEach,     // unrelated keys; uses every hit
    kPeek,     // uses nothing
  };

  struct Flushed {
    FlushState state;
    uint64_t losses;
  };

  // One session's blocks in one namespace.
  struct Group {
    std::string space;
    std::string session;
    BlockTotals totals;
    GroupPosition position;
  };
  struct Listing {
    std::vector<Group> groups;  // one page, largest first
    uint64_t total = 0;         // how many groups match, on this page or another
  };

  // The blocks in one stretch of the index.
  struct ScanPage {
    struct Members {
      std::vector<Key> roots;  // those with no parent
      std::vector<Key> others;
    };
    std::map<std::string, Members> by_space;
    EntryId next;  // where the next stretch starts, or kNoEntry
  };

  Store(const Settings& settings, Clock clock);

  TierPort& tier_port() { return port_; }
  Recovery& recovery() { return recovery_; }
  const ArenaFile& arena_file() const { return catalog_.arena.file(); }
  size_t max_blocks() const { return max_blocks_; }
  Bytes memory() const { return catalog_.arena.memory(); }
  void allow(const std::map<std::string, Allowance>& tenants);
  // A closed store answers puts with kBusy.
  void set_open(bool open);
  // Returns unless the lock is stuck.
  void ping() { const WriteLock lock(core_.lock); }

  // Where each block is, or why it is missing. Every other query for presence is made of this one.
  // It adds nothing to the hit rate, since the caller may have several nodes' answers to join.
  std::vector<LookupOutcome> presence(std::string_view space, Keys keys, Query query);
  void count_lookups(std::string_view tenant, const OutcomeCounts& counts);
  // These two answer for this node alone, and count the result.
  size_t lookup(std::string_view space, Keys keys);
  std::vector<Status> exists(std::string_view space, Keys keys);
  std::vector<Status> peek(std::string_view space, Keys keys);

  // Counts as a use of the blocks, and waits up to `timeout` for cold ones.
  Lease read(std::string_view space, Keys keys, Millis timeout = {}, const Portion& portion = {});
  // For each block, a number that stays the same only while its bytes do; or 0 if the block is
  // missing or not in a segment. It puts off their expiry, and is no use otherwise.
  std::vector<uint64_t> versions(std::string_view space, Keys keys);
  // Starts promoting these blocks and their ancestors, heads first. Returns how many are cold.
  size_t prefetch(std::string_view space, Keys keys);

  // Waits up to `timeout` for transfers and write-behind to give back space.
  Reservation reserve(const Put& put, Millis timeout);
  void commit(Reservation& reservation);
  // Waits up to `timeout` for all puts up to that ticket to be synced.
  Flushed flush(uint64_t ticket, Millis timeout);

  // Acts on the blocks that were first put with the session. Pin and prefetch take in their
  // ancestors. Only a pin has a duration, and one of 0 ends it.
  SessionReply session_call(const std::string& session, SessionAction action,
                            uint64_t duration_ms = 0, std::string_view tenant = {});
  // Ends the pins of that tenant, or of all, on that session, or on all.
  void unpin(const std::optional<std::string>& tenant, const std::optional<std::string>& session);

  Found find(std::string_view space, Keys keys, Intent intent);
  PlacementInfo placement_info(std::string_view space, Keys keys);
  // Of these blocks and their ancestors, heads first, at most `most` from the `first` on.
  std::vector<BlockRun> lineage(std::string_view space, Keys keys, size_t first, size_t most);
  ScanPage scan_page(EntryId from, bool leaves_only);

  // Drops expired blocks from the next part of the index, which requests never see in any case. It
  // also ends pins whose time is up, and goes on with a purge's erasure.
  void sweep();

  // What the policy has learnt, for a later process. Bytes that are no snapshot are ignored.
  std::string policy_snapshot() { return catalog_.chains.snapshot(core_.lock).encode(); }
  void restore_policy(std::string_view snapshot);

  // At most `most` groups that come behind `after`. With no filter but a tenant, this costs only
  // what it returns; with a session or a salt, what that has; and otherwise a pass over all labels.
  Listing list(const BlockFilter& filter, GroupPosition after = {}, size_t most = SIZE_MAX);
  BlockTotals totals(const BlockFilter& filter);
  Interests interests();
  // The lookups of that session, and those that ended as one of `ends` did, with their namespaces.
  std::vector<std::pair<std::string, LookupLog::Turn>> turns(std::string_view tenant,
                                                             const std::string& session,
                                                             std::vector<uint64_t> ends);
  // A name with a dot is one part of the figure before the dot.
  Counters counters();
  std::map<std::string, Counters> tenant_counters();
  // A tenant's blocks and bytes on each tier.
  Counters tier_usage(std::string_view tenant);

 private:
  friend class Lease;
  struct Scan;
  struct Get;

  Account& account_of(std::string_view space) USES_POLICY {
    return catalog_.tenants[catalog_.tenants.of_space(space)];
  }
  // Calls visit(i, id) on each key's entry, until it returns false. Lets writers in meanwhile.
  template <typename Visit>
  void find_each(ReadLock& lock, UseBatch& uses, std::string_view space, Keys keys, Visit visit,
                 bool with_details = false) READS_INDEX;
  void expire(std::span<const EntryId> ids);

  bool any_stored(std::string_view space, Keys keys);
  void scan(std::string_view space, Keys keys, Query query, ChainId chain, Scan& out);
  void log_lookup(LookupLog& log, std::string_view space, Keys keys,
                  std::span<const LookupOutcome> outcomes, size_t found, Query query);
  void log_failed_read(LookupLog& log, std::string_view space, Keys keys,
                       std::span<const Status> statuses);
  bool is_ancestor(std::string_view space, const Key& wanted, Key from, size_t most_steps);

  void pin_resident(Get& get);
  LookupLog& report_get(Get& get);
  std::vector<EntryId> pin_or_load(WriteLock& lock, Get& get, bool last_try) WRITES_INDEX;
  void read_cold(Get& get, Millis timeout);
  void add_hit(Get& get, Arena::Run run, uint32_t size) READS_INDEX;
  void persist_again(std::span<const EntryId> pinned);

  std::vector<EntryRef> with_ancestors(ReadLock& lock,
                                       std::span<const EntryRef> blocks) READS_INDEX;
  std::vector<EntryRef> with_ancestors(ReadLock& lock, std::string_view space,
                                       Keys keys) READS_INDEX;
  std::vector<EntryRef> blocks_of(const SessionName& session, bool ancestors_too);
  size_t promote(std::span<const EntryRef> heads_first);
  size_t demote(std::span<const EntryRef> blocks, bool everywhere);
  SessionReply pin_session(const SessionName& session, uint64_t duration_ms);

  void load_duplicates(const Put& put, WriteLock& lock, Steady::time_point give_up,
                       std::deque<ScopedPin>& pins) WRITES_INDEX;
  ChainId chain_of_put(const Put& put, TenantId tenant) USES_POLICY;
  void reserve_some(WriteLock& lock, const Put& put, TenantId tenant, ChainId chain, bool last_try,
                    Reservation& out) WRITES_INDEX;
  void refuse(const Put& put, size_t count, RejectReason why, Reservation& out) WRITES_INDEX;
  void persist_duplicate(EntryId id) WRITES_INDEX;
  bool space_may_come() const USES_POLICY;

  Lease::Claims& claims_of(Lease& lease) READS_INDEX;
  void count_reserved(const Lease::Allocation& allocation, int sign) WRITES_INDEX;
  void release(const Lease::Claims& claims);

  Listing list_largest(const std::optional<std::string>& tenant, GroupPosition after, size_t most);
  Listing list_matching(const BlockFilter& filter, GroupPosition after, size_t most);
  std::vector<std::pair<std::string, Usage>> usages();

  StoreCore core_;
  Catalog& catalog_ = core_.catalog;
  TierPort port_{core_};
  Recovery recovery_{*this, core_};
  const size_t max_blocks_;
  const bool prefetch_on_lookup_;
  const bool verify_duplicates_;
  const bool logs_lookups_;
  const uint64_t ttl_ms_;
  const std::array<uint64_t, 2> version_seeds_{random_u64(), random_u64()};
  bool open_ GUARDED_BY(may::use_policy) = true;
  uint64_t reserved_bytes_ GUARDED_BY(may::use_policy) = 0;
  std::atomic<size_t> leases_ = 0;  // that hold a claim; changes only under some lock
  std::atomic<EntryId> next_to_sweep_ = 1;
};

template <typename Visit>
void Store::find_each(ReadLock& lock, UseBatch& uses, std::string_view space, Keys keys,
                      Visit visit, bool with_details) {
  auto space_id = catalog_.index.names.find_space(space);
  for (size_t first = 0; first < keys.size(); first += Index::kGroup) {
    if (lock.writer_waits()) {
      uses.finish();
      lock.yield();
      space_id = catalog_.index.names.find_space(space);
    }
    const Index::IdGroup ids =
        catalog_.index.find_group(space_id, keys.subspan(first), with_details);
    for (size_t i = first; i < std::min(keys.size(), first + Index::kGroup); ++i) {
      if (!visit(i, ids[i - first])) return uses.finish();
    }
  }
  uses.finish();
}

}  // namespace ctxmem
