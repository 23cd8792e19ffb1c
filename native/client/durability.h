#pragma once

#include "client/fleet.h"

namespace ctxmem {

// Remembers what a flush must cover, on each node. Thread-safe.
class Durability {
 public:
  void note_put(const Link& link, uint64_t boot_id, const Receipt& receipt);
  bool flush(Fleet& fleet, Steady::time_point deadline);

 private:
  struct Owed {
    uint64_t boot_id;
    Receipt receipt;
    uint64_t serial = 0;  // of its latest put
    bool reported_lost = false;
    bool reported_away = false;
  };
  enum class Outcome : uint8_t { kSynced, kUnsynced, kLost, kAway };

  static Outcome flush_on(Link& link, const std::optional<Owed>& owed, Steady::time_point deadline);

  std::mutex mutex_;
  std::map<wire::Endpoint, Owed> owed_;
  uint64_t puts_ = 0;
};

}  // namespace ctxmem
