#pragma once

#include <list>

#include "base/mutex.h"
#include "base/system.h"
#include "routing/location.h"

namespace ctxmem {

// The locations that a client's latest lookups have found, so that the gets and puts that follow
// ask nobody. The shards of a model have the same keys, so each can use another's. Thread-safe.
class LocationCache {
 public:
  // Hashes of a namespace, and of its model's name.
  struct Owner {
    uint64_t space = 0;
    uint64_t model = 0;
  };

  struct Placed {
    ChainLocation location;
    // The whole chain and its nodes, if this put takes it past an anchor, so that it needs entries.
    std::vector<Mark> to_advertise = {};
    size_t first_new = 0;
    std::vector<NodeId> nodes = {};
  };

  // If another shard of the same request has been planned first, `location` takes its targets.
  // Without `from_start`, the keys are only a part of their chain.
  void add(Owner owner, Keys keys, ChainLocation& location, size_t replicas, bool from_start);

  std::optional<ChainLocation> for_get(Owner owner, Keys keys);
  // Finds nothing unless every key has a target. The keys then count as part of the chain.
  std::optional<Placed> for_put(Owner owner, const std::optional<Key>& parent, Keys keys,
                                size_t replicas, const Label& label);
  // The nodes of the chains that have lately been put with that session.
  std::vector<NodeId> nodes_of(const std::string& session);
  // Drops what a call has found to be wrong.
  void forget(Owner owner, Keys keys);

 private:
  struct Chain {
    Owner owner;
    std::vector<Mark> marks;
    ChainLocation location;
    size_t replicas;
    bool from_start;
    Steady::time_point made;
    uint64_t session = 0;
  };
  using Chains = std::list<Chain>;
  struct Match {
    Chains::iterator chain;
    size_t first;  // the position of the first key that was sought
  };

  template <typename Place>
  std::optional<Match> best_match(Owner owner, Place place) REQUIRES(mutex_);
  std::optional<Match> containing(Owner owner, Keys keys) REQUIRES(mutex_);
  std::optional<Match> continued_by(Owner owner, const std::optional<Key>& parent, Keys keys)
      REQUIRES(mutex_);
  void erase(Chains::iterator chain) REQUIRES(mutex_);
  void trim() REQUIRES(mutex_);

  Mutex mutex_;
  Chains chains_ GUARDED_BY(mutex_);  // the last used first
  size_t marks_ GUARDED_BY(mutex_) = 0;
};

}  // namespace ctxmem
