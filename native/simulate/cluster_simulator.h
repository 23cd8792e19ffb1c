#pragma once

#include "routing/location.h"
#include "simulate/simulated_cluster.h"

namespace ctxmem {

// Plays requests against a cluster of DRAM nodes, through the clients' own Search and the nodes'
// own Stores and Directories, on a virtual clock and with no payload. Not thread-safe.
class ClusterSimulator {
 public:
  struct Settings {
    size_t nodes;
    size_t blocks_per_node;
    uint32_t block_tokens;
    size_t replicas = 1;
  };
  struct Outcome {
    int64_t hits = 0;
    int64_t stored = 0;   // the prefix that asking every node would have found
    int64_t reached = 0;  // nodes, by the lookup, the get and the put together
  };

  explicit ClusterSimulator(const Settings& settings);

  // Looks the chain up, gets its prefix and puts the rest. Requests must come in time order.
  Outcome play(uint64_t time_ms, Keys keys);
  SimulatedCluster& cluster() { return cluster_; }

 private:
  std::vector<std::unique_ptr<Store>> make_stores();
  size_t stored_prefix(Keys keys);
  void put(Store& store, Keys keys, size_t first, size_t end);

  const Settings settings_;
  uint64_t now_ms_ = 1;
  SimulatedCluster cluster_;
};

}  // namespace ctxmem
