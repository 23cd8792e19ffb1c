#pragma once

#include "client/cluster_client.h"

namespace ctxmem {

// Remembers what a flush must cover, on each node. Thread-safe.
class Durability {
 public:
  void note_put(const ConnectionPool& pool, uint64_t boot_id, const Receipt& receipt);
  bool flush(ClusterClient& cluster, Steady::time_point deadline);

 private:
  struct Unflushed {
    uint64_t boot_id;
    Receipt receipt;
    uint64_t serial = 0;  // of its latest put
    bool reported_lost = false;
    bool reported_away = false;
  };
  enum class Outcome : uint8_t { kSynced, kUnsynced, kLost, kAway };

  static Outcome flush_on(ConnectionPool& pool, const std::optional<Unflushed>& unflushed,
                          Steady::time_point deadline);

  Mutex mutex_;
  std::map<wire::Endpoint, Unflushed> unflushed_ GUARDED_BY(mutex_);
  uint64_t puts_ GUARDED_BY(mutex_) = 0;
};

}  // namespace ctxmem
