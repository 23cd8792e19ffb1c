#pragma once

#include "client/link.h"

namespace ctxmem {

// Remembers what a flush must cover. Thread-safe.
class Durability {
 public:
  void note_put(uint64_t boot_id, const Receipt& receipt) {
    const std::lock_guard lock(mutex_);
    // Once a loss has been reported, the next flush speaks of the puts that came after it.
    if (!owed_ || owed_->reported_lost) owed_ = Owed{boot_id, receipt};
    if (owed_->boot_id == boot_id) {
      owed_->receipt.ticket = std::max(owed_->receipt.ticket, receipt.ticket);
      owed_->receipt.losses = std::min(owed_->receipt.losses, receipt.losses);
    }
    ++puts_;
  }

  bool flush(Link& link, Steady::time_point deadline);

 private:
  struct Owed {
    uint64_t boot_id;
    Receipt receipt;
    bool reported_lost = false;
  };

  std::mutex mutex_;
  std::optional<Owed> owed_;
  uint64_t puts_ = 0;
};

}  // namespace ctxmem
