#pragma once

#include <deque>
#include <functional>
#include <list>
#include <set>

#include "index/store_lock.h"
#include "policy/anchors.h"
#include "policy/ranking.h"
#include "policy/snapshot.h"

namespace ctxmem {

// The retention policy: recognises a conversation from one request to the next, even after its
// blocks have gone, and says which is least worth keeping.
//
// It sees only keys and times. A chain is known by the hashes of a few of its keys, its anchors.
// The table grows with the index, and only while its oldest chain is still of use. Otherwise the
// tenant that has the most chains loses the one that has been idle for longest, whose blocks are
// then the first to go. Under the `lru` policy every call gives kNoChain.
class Chains {
 public:
  struct Settings {
    Policy policy = Policy::kAdaptive;
    // Whether a namespace holds recurrent state, which no other block can stand in for.
    std::function<bool(std::string_view)> is_recurrent = [](std::string_view) { return false; };
  };

  // What the policy needs of the cache that it serves.
  class Cache {
   public:
    virtual void set_priority(const Priority& priority) USES_POLICY = 0;
    virtual bool has_blocks_of(ChainId chain) const USES_POLICY = 0;
    virtual size_t entries() const USES_POLICY = 0;
    virtual uint32_t tenant_of(std::string_view space) USES_POLICY = 0;

   protected:
    ~Cache() = default;
  };

  // Keys that a request names, of which only the first `depth` can be anchors.
  struct Request {
    std::string_view space;
    Keys keys;
    size_t depth = 0;
  };

  // The table may have this many chains however small the index is.
  static constexpr size_t kLeastSlots = 65536;

  Chains(Settings settings, uint64_t dram_bytes, size_t max_entries, Cache& cache);

  // Searches the keys for anchors. It needs no lock, since a new prompt costs a probe for each key.
  Request recognise(std::string_view space, Keys keys) const;

  // A request has arrived. No chain is made for one that finds nothing at all.
  ChainId ask(const Request& request, bool any_stored, uint64_t now_ms) USES_POLICY;
  // Records what it found. The chain is evicted last until that is fetched and the rest is put.
  void answered(ChainId id, size_t found, Keys missing) USES_POLICY;
  // The same protection, for blocks that are prefetched. Makes a chain if `id` names none.
  ChainId expect(ChainId id, std::string_view space, uint64_t now_ms) USES_POLICY;

  // Whether a get of the chain's blocks belongs to the request that last asked for the chain.
  bool is_being_served(ChainId id, uint64_t now_ms) const USES_POLICY;
  void fetched(ChainId id, size_t blocks) USES_POLICY;

  // `session` is a hash, or 0. `owner` is the chain of the put's last block, if that is stored.
  // `rooted` says that the put's parent is stored.
  ChainId begin_put(const Put& put, uint64_t session, ChainId owner, bool rooted, bool may_decline,
                    uint64_t now_ms) USES_POLICY;
  // Whether the rest of the put under way is turned away. Only one that follows a lookup can be.
  bool declined() USES_POLICY;
  // Yields the lock in the middle of a put, which other puts may then overtake.
  void yield_in_put(WriteLock& lock) WRITES_INDEX;
  void end_put(ChainId id, const Put& put, size_t count) USES_POLICY;

  void hint(uint64_t session, Hint hint, uint64_t now_ms) USES_POLICY;

  // The chain to lose a block. With `for_own_put`, the room is for the put under way; if that put's
  // chain is worth less than any other, the put is declined and the result is kNoChain.
  ChainId least(const Ranking& ranking, bool for_own_put) USES_POLICY;
  size_t size() const USES_POLICY { return chains_.size() - kFirstChainSlot; }

  // These three take the lock themselves, in short steps, and compute outside it.
  // Fits the model again if an eviction has found it stale.
  void learn_if_due(StoreLock& store_lock) EXCLUDES(may::read_index);
  PolicySnapshot snapshot(StoreLock& store_lock) EXCLUDES(may::read_index);
  void restore(StoreLock& store_lock, const PolicySnapshot& snapshot) EXCLUDES(may::read_index);

 private:
  using IdleInterval = ReturnModel::IdleInterval;

  // What a chain hands on to its next turn.
  struct History {
    uint32_t turns = 0;
    float log_gap = 0;
    uint64_t session = 0;
  };

  struct Chain {
    ChainId id = kNoChain;
    uint32_t tenant = 0;
    uint64_t space = 0;
    uint32_t length = 0;
    bool recurrent = false;
    bool busy = false;
    bool declined = false;  // until its next lookup
    bool grows = false;     // the put under way adds keys that no lookup has named
    History history;
    IdleInterval interval;
    std::optional<IdleInterval> hinted;  // runs beside `interval`, from the end of the response on
    uint64_t asked_ms = 0;
    uint64_t busy_ms = 0;
    uint64_t busy_bytes = 0;  // put_bytes_ at that time
    uint64_t serial = 0;      // of the latest interval
    uint64_t used = 0;        // the serial of the latest use
    uint32_t to_fetch = 0;
    uint32_t to_store = 0;
    std::list<uint32_t>::iterator place;
  };

  // The least valued chain found so far. Of two that are worth the same, the older goes.
  struct Candidate {
    double worth;
    uint64_t serial;
    ChainId chain;
    auto operator<=>(const Candidate&) const = default;
  };

  Chain* find(ChainId id);
  void advance(uint64_t now_ms) USES_POLICY;
  void set_anchor(const Chain& chain, Anchor anchor, uint64_t hash);
  void set_tip(Chain& chain, Keys last_keys, uint32_t length);

  bool is_worth_remembering(const Chain& chain) const USES_POLICY;
  ChainId take_slot() USES_POLICY;
  Chain& create(std::string_view space) USES_POLICY;
  Chain& create_first_turn(std::string_view space, size_t new_blocks) USES_POLICY;
  Chain& record_return(const Anchors::Match& match, std::string_view space, Keys keys) USES_POLICY;
  void end_intervals(Chain& chain, double yield);
  void begin_interval(Chain& chain, uint32_t kind);
  uint32_t pace_of(const History& history) const;
  void set_busy(Chain& chain, bool busy) USES_POLICY;

  static Priority idle_priority(const Chain& chain);
  void publish(const Chain& chain) USES_POLICY;
  double worth(uint32_t grade, uint32_t bin) const;
  uint32_t bin_of(const Priority& priority) const {
    return ReturnModel::bin_of(now_ms_ - priority.since_ms);
  }
  bool learnt() const { return returns_ >= kLeastReturns; }
  void end_overdue_requests(const Ranking& ranking) USES_POLICY;
  void search_bins(const Ranking::Grade& priorities, uint32_t grade, uint32_t first, uint32_t end,
                   Candidate& least) const;

  // With fewer returns than this the model says too little, and the order is LRU.
  static constexpr uint64_t kLeastReturns = 64;

  const Settings settings_;
  const uint64_t dram_bytes_;
  const size_t max_slots_;
  Cache& cache_;
  Anchors anchors_;
  ReturnModel model_;
  std::atomic<bool> fit_due_ = false;
  ChainId declinable_ = kNoChain;  // during a put
  uint64_t now_ms_ = 0;
  uint64_t serial_ = 0;
  uint64_t returns_ = 0;
  uint64_t put_bytes_ = 0;
  double usual_log_gap_ = 0;
  size_t unranked_below_ = 0;                         // these slots still have their rank of LRU
  StableArray<Chain> chains_;                         // by slot
  std::deque<std::list<uint32_t>> by_recency_;        // each tenant's slots, oldest first
  std::set<std::pair<uint64_t, uint32_t>> unhinted_;  // session and slot, used since its last hint
};

}  // namespace ctxmem
