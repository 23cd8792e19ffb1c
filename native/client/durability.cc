#include "client/durability.h"

namespace ctxmem {

bool Durability::flush(Link& link, Steady::time_point deadline) {
  std::unique_lock lock(mutex_);
  const std::optional<Owed> owed = owed_;
  const uint64_t puts = puts_;
  lock.unlock();

  bool synced = false;
  bool lost = false;
  link.with_lane(deadline, [&](Lane& lane) {
    lost = owed && owed->boot_id != lane.welcome().boot_id;
    while (!lost && Steady::now() < deadline) {
      const auto reply =
          lane.ask<wire::Flushed>(wire::Flush{lane.patience_ms(), owed ? owed->receipt.ticket : 0});
      lost = owed && reply.losses != owed->receipt.losses;
      synced = !lost && reply.state == FlushState::kSynced;
      if (reply.state != FlushState::kProgressing) return;
    }
  });

  lock.lock();
  if (lost && owed_) owed_->reported_lost = true;
  if (synced && puts == puts_) owed_.reset();
  return synced;
}

}  // namespace ctxmem
