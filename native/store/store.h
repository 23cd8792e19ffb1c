#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include "cache/scoped_pin.h"
#include "cache/session_pins.h"
#include "store/lease.h"
#include "tiering/faults.h"
#include "tiering/write_behind.h"

namespace ctxmem {

// The block cache, as clients see it; cold tiers see it through a TierPort. Thread-safe: one lock,
// taken once a batch, and never held while bytes move.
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
  };
  using Clock = std::function<uint64_t()>;  // milliseconds, never going back
  using Counters = std::map<std::string, uint64_t>;

  // The blocks that share a namespace and a label.
  struct Group {
    std::string space;
    Label label;
    uint64_t blocks = 0;
    uint64_t bytes = 0;
    uint64_t dram_blocks = 0;
    std::array<uint64_t, kTiers> cold_blocks{};
  };

  struct Flushed {
    FlushState state;
    uint64_t losses;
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

  void allow(const std::map<std::string, Allowance>& tenants);

  // These four count as a use of what they find.
  size_t lookup(std::string_view space, Keys keys);
  std::vector<Status> exists(std::string_view space, Keys keys);
  // As lookup() if `prefix`, but it goes on past a miss, and else as exists(). The caller joins
  // several nodes' answers, and has one of them count the result.
  std::vector<LookupOutcome> seek(std::string_view space, Keys keys, bool prefix);
  // Waits up to `timeout` for cold blocks.
  Lease read(std::string_view space, Keys keys, Millis timeout = {}, const Portion& portion = {});
  void count_lookups(std::string_view tenant, const OutcomeCounts& counts);
  // As exists(), but neither a use nor counted.
  std::vector<Status> peek(std::string_view space, Keys keys);
  // Starts promoting these blocks and their ancestors, heads first. Returns how many are cold.
  size_t prefetch(std::string_view space, Keys keys);

  // Acts on the blocks that were first put with the session. Pin and prefetch take in their
  // ancestors. Only a pin has a duration, and one of 0 ends it.
  SessionReply session_call(const std::string& session, SessionAction action,
                            uint64_t duration_ms = 0, std::string_view tenant = {});

  // Ends the pins of that tenant, or of all, on that session, or on all.
  void unpin(const std::optional<std::string>& tenant, const std::optional<std::string>& session);

  // Waits up to `timeout` for transfers and write-behind to give back space.
  Reservation reserve(const Put& put, Millis timeout);
  void commit(Reservation& reservation);
  // Waits up to `timeout` for all puts up to that ticket to be synced.
  Flushed flush(uint64_t ticket, Millis timeout);

  PlacementInfo placement_info(std::string_view space, Keys keys);
  // Of these blocks and their ancestors, heads first, at most `most` from the `first` on.
  std::vector<BlockRun> lineage(std::string_view space, Keys keys, size_t first, size_t most);
  // A closed store answers puts with kBusy.
  void set_open(bool open);
  ScanPage scan_page(EntryId from, bool leaves_only);

  // Drops expired blocks from the next part of the index. Others never see them in any case.
  void sweep();

  std::vector<Group> groups();
  Interests interests();
  // The lookups of that session, and those that ended as one of `ends` did, with their namespaces.
  std::vector<std::pair<std::string, LookupLog::Turn>> turns(std::string_view tenant,
                                                             const std::string& session,
                                                             std::vector<uint64_t> ends);
  // A name with a dot is one part of the figure before the dot.
  Counters counters();
  std::map<std::string, Counters> tenant_counters();
  // Returns unless the lock is stuck.
  void ping() { const Lock lock(mutex_); }
  const ArenaFile& arena_file() const { return catalog_.arena.file(); }
  Bytes memory() const { return catalog_.arena.memory(); }

 private:
  friend class Lease;
  friend class TierPort;
  using Lock = std::unique_lock<std::mutex>;

  Account& account_of(std::string_view space) {
    return catalog_.tenants[catalog_.tenants.of_space(space)];
  }
  std::vector<EntryId> find_all(std::string_view space, Keys keys) const;
  std::vector<LookupOutcome> seek_prefix(std::string_view space, Keys keys, bool to_the_end);
  std::vector<LookupOutcome> seek_each(std::string_view space, Keys keys);
  void note_interest(std::string_view space, size_t asked, size_t found);
  void note_turn(std::string_view space, Keys keys, std::span<const LookupOutcome> outcomes);
  void note_failed_read(std::string_view space, Keys keys, std::span<const Status> statuses);
  std::vector<EntryId> pin_or_fault(std::string_view space, Keys keys, bool last_try, Lease& lease);
  ChainId chain_of_read(std::string_view space, Keys keys, std::span<const EntryId> ids,
                        uint64_t now_ms);
  std::vector<EntryId> with_ancestors(std::span<const EntryId> ids, uint64_t now_ms);
  size_t promote(std::span<const EntryId> heads_first, uint64_t now_ms);
  void wake_readers();
  void load_duplicates(const Put& put, Lock& lock, Steady::time_point give_up,
                       std::deque<ScopedPin>& pins);
  ChainId chain_of_put(const Put& put, TenantId tenant);
  void reserve_some(const Put& put, TenantId tenant, ChainId chain, bool last_try,
                    Reservation& out);
  void refuse(const Put& put, size_t count, RejectReason why, Reservation& out);
  bool space_may_come() const { return leases_ > 0 || faults_.busy() || dirty_.moving(); }
  void persist(EntryId id);
  void persist_duplicate(EntryId id);
  void claim(Lease& lease, EntryId id, uint32_t size, std::optional<Arena::Run> reserved);
  void unreserve(const Lease::Claim& claim);
  void release(const Lease::Claims& claims);

  // Calls visit(id) on each stored block, and lets others have the lock now and then: when `visit`
  // returns false, and after each stride.
  template <typename Visit>
  void scan(Visit visit) {
    for (EntryId id = 1;; std::this_thread::yield()) {
      const Lock lock(mutex_);
      const uint64_t now = clock_();
      if (id >= catalog_.index.end()) return;
      for (const EntryId end = std::min(catalog_.index.end(), id + kScanStride); id < end;) {
        const EntryId next = id++;
        if (catalog_.index[next].stored() && !catalog_.expire_if_due(next, now) && !visit(next))
          break;
      }
    }
  }

  static constexpr EntryId kScanStride = 16384;
  static constexpr uint64_t kMaxPinMs = uint64_t{24} * 3600 * 1000;

  Clock clock_;
  std::mutex mutex_;
  std::condition_variable changed_;  // for requests: space, a load or a sync has come
  std::condition_variable to_write_;
  std::condition_variable to_sync_;
  std::array<std::condition_variable, kTiers> to_read_;
  Catalog catalog_;
  WriteBehind dirty_{catalog_};
  Faults faults_{catalog_};
  SessionPins session_pins_;
  bool prefetch_on_lookup_;
  bool verify_duplicates_;
  bool logs_lookups_;
  uint64_t ttl_ms_;
  bool open_ = true;
  size_t leases_ = 0;  // that hold a claim
  uint64_t reserved_bytes_ = 0;
  EntryId next_to_sweep_ = 1;
};

}  // namespace ctxmem
