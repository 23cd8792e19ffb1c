#pragma once

#include <deque>
#include <functional>
#include <list>
#include <set>
#include <unordered_map>

#include "policy/return_model.h"
#include "types/block.h"
#include "types/rank.h"

namespace ctxmem {

// The retention policy: recognises a conversation from one request to the next, even after its
// blocks have gone, and says which is least worth keeping. Not thread-safe.
//
// It sees only keys and times. A chain is known by the hashes of a few of its keys, its anchors.
// The table is bounded; of the tenant that has the most chains, the one that has been idle for
// longest makes way, and its blocks are then the first to go. Under the `lru` policy every call
// gives kNoChain.
class Chains {
 public:
  struct Settings {
    Policy policy = Policy::kAdaptive;
    // Whether a namespace holds recurrent state, which no other block can stand in for.
    std::function<bool(std::string_view)> is_recurrent = [](std::string_view) { return false; };
  };
  using Publish = std::function<void(const Rank&)>;
  using TenantOf = std::function<size_t(std::string_view space)>;

  Chains(Settings settings, uint64_t dram_bytes, Publish publish, TenantOf tenant_of);

  // A request for these keys has arrived. No chain is made for one that finds nothing at all.
  ChainId ask(std::string_view space, Keys keys, bool any_stored, uint64_t now_ms);
  // What it found. The chain goes last until that is fetched and the rest is put.
  void answered(ChainId id, size_t found, Keys missing);
  // The same protection, for blocks that are prefetched. Makes a chain if `id` names none.
  ChainId expect(ChainId id, std::string_view space, uint64_t now_ms);

  // Whether a get of the chain's blocks is part of the request that it was last asked for by.
  bool is_being_served(ChainId id, uint64_t now_ms) const;
  void fetched(ChainId id);

  // `session` is a hash, or 0. `owner` is the chain of the put's last block, if that is stored.
  // `rooted`: its parent is.
  ChainId begin_put(const Put& put, uint64_t session, ChainId owner, bool rooted, bool may_decline,
                    uint64_t now_ms);
  // Whether the rest of the put under way is turned away. Only one that follows a lookup can be.
  bool declined() const;
  void end_put(ChainId id, const Put& put, size_t count);

  void hint(uint64_t session, Hint hint, uint64_t now_ms);

  // The chain to lose a block; or kNoChain if the put under way is a rival, and worth less than
  // any.
  ChainId least(const std::set<Rank>& ranking, bool put_is_rival);
  size_t size() const { return chains_.size() - kFirstChainSlot; }

 private:
  using IdleInterval = ReturnModel::IdleInterval;
  // From the deepest: the last key, the one before (the last may be a partial block), the middle
  // one, and where the next put is expected.
  enum Anchor : uint8_t { kTip, kBeforeTip, kMiddle, kCursor, kAnchors };

  // What a chain hands on to its next turn.
  struct History {
    uint32_t turns = 0;
    float log_gap = 0;
    uint64_t session = 0;
  };

  struct Chain {
    ChainId id = kNoChain;
    uint64_t space = 0;
    uint32_t tenant = 0;
    bool recurrent = false;
    uint32_t length = 0;
    History history;
    std::array<uint64_t, kAnchors> anchors{};
    IdleInterval interval;
    std::optional<IdleInterval> hinted;  // runs beside `interval`, from the end of the response on
    bool busy = false;
    bool declined = false;  // until its next lookup
    bool grows = false;     // the put under way adds keys that no lookup has named
    uint64_t asked_ms = 0;
    uint64_t busy_ms = 0;
    uint64_t busy_bytes = 0;  // put_bytes_ at that time
    uint64_t serial = 0;      // of the latest interval
    uint64_t used = 0;        // the serial of the latest use
    size_t to_fetch = 0;
    size_t to_store = 0;
    std::list<uint32_t>::iterator place;
  };

  struct Match {
    Chain* chain = nullptr;
    Anchor anchor = kTip;
    size_t at = 0;  // among the keys
  };

  Chain* find(ChainId id);
  uint64_t hash(uint64_t space, const Key& key) const;
  Match match(uint64_t space, const Key& key);
  Match deepest_match(uint64_t space, Keys keys);
  void set_anchor(Chain& chain, Anchor anchor, uint64_t hash);
  void set_tip(Chain& chain, Keys last_keys, uint32_t length);

  Chain& create(std::string_view space);
  Chain& come_back(const Match& match, std::string_view space, Keys keys);
  void end_intervals(Chain& chain, double yield);
  void begin_interval(Chain& chain, uint32_t kind);
  uint32_t pace_of(const History& history) const;
  void set_busy(Chain& chain, bool busy);
  static Rank idle_rank(const Chain& chain);
  void publish(const Chain& chain);
  double worth(const Rank& rank) const;
  bool learnt() const;
  void learn();
  void end_overdue_requests(const std::set<Rank>& ranking);

  Settings settings_;
  uint64_t dram_bytes_;
  Publish publish_;
  TenantOf tenant_of_;
  ReturnModel model_;
  uint64_t seed_;
  ChainId declinable_ = kNoChain;  // during a put
  uint64_t now_ms_ = 0;
  uint64_t serial_ = 0;
  uint64_t returns_ = 0;
  uint64_t put_bytes_ = 0;
  double usual_log_gap_ = 0;
  std::vector<Chain> chains_;                   // by slot; never reallocated
  std::deque<std::list<uint32_t>> by_recency_;  // each tenant's slots, oldest first
  std::unordered_map<uint64_t, uint32_t> slot_by_anchor_;
  std::set<std::pair<uint64_t, uint32_t>> unhinted_;  // session and slot, used since its last hint
};

}  // namespace ctxmem
