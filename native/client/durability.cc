#include "client/durability.h"

namespace ctxmem {

void Durability::note_put(const Link& link, uint64_t boot_id, const Receipt& receipt) {
  const std::lock_guard lock(mutex_);
  // Once a loss has been reported, the next flush speaks of the puts that came after it. So too
  // if another node has taken over from one that is away.
  std::erase_if(owed_, [&](const auto& known) {
    return known.second.reported_lost ||
           (known.second.reported_away && known.first != link.endpoint());
  });
  Owed& owed = owed_.try_emplace(link.endpoint(), Owed{boot_id, receipt}).first->second;
  if (owed.boot_id == boot_id) {
    owed.receipt.ticket = std::max(owed.receipt.ticket, receipt.ticket);
    owed.receipt.losses = std::min(owed.receipt.losses, receipt.losses);
  }
  owed.reported_away = false;
  owed.serial = ++puts_;
}

Durability::Outcome Durability::flush_on(Link& link, const std::optional<Owed>& owed,
                                         Steady::time_point deadline) {
  Outcome outcome = Outcome::kUnsynced;
  const Status status = link.with_lane(deadline, [&](Lane& lane) {
    if (owed && owed->boot_id != lane.welcome().boot_id) outcome = Outcome::kLost;
    while (outcome == Outcome::kUnsynced && Steady::now() < deadline) {
      const auto reply =
          lane.ask<wire::Flushed>(wire::Flush{lane.timeout_ms(), owed ? owed->receipt.ticket : 0});
      if (reply.state == FlushState::kSynced) outcome = Outcome::kSynced;
      if (owed && reply.losses != owed->receipt.losses) outcome = Outcome::kLost;
      if (reply.state != FlushState::kProgressing) return;
    }
  });
  return status == Status::kUnavailable ? Outcome::kAway : outcome;
}

bool Durability::flush(Fleet& fleet, Steady::time_point deadline) {
  const auto peers = fleet.peers(deadline);
  std::unique_lock lock(mutex_);
  const auto debts = owed_;
  lock.unlock();
  if (debts.empty()) {
    return std::ranges::any_of(*peers, [&](const Peer& peer) {
      return flush_on(*peer.link, std::nullopt, deadline) == Outcome::kSynced;
    });
  }

  bool synced = true;
  for (const auto& [endpoint, owed] : debts) {
    const auto peer =
        std::ranges::find(*peers, endpoint, [](auto& p) { return p.link->endpoint(); });
    const Outcome outcome =
        peer == peers->end() ? Outcome::kAway : flush_on(*peer->link, owed, deadline);
    synced = synced && outcome == Outcome::kSynced;
    const std::lock_guard again(mutex_);
    const auto now = owed_.find(endpoint);
    if (now == owed_.end()) continue;
    const bool unchanged = now->second.serial == owed.serial;
    now->second.reported_lost = now->second.reported_lost || outcome == Outcome::kLost;
    now->second.reported_away = outcome == Outcome::kAway && unchanged;
    if (outcome == Outcome::kSynced && unchanged) owed_.erase(now);
  }
  return synced;
}

}  // namespace ctxmem
