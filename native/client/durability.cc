#include "client/durability.h"

namespace ctxmem {

void Durability::note_put(const ConnectionPool& pool, uint64_t boot_id, const Receipt& receipt) {
  const MutexLock lock(mutex_);
  // A put clears the errors that a flush has already reported: a loss on any node, and the absence
  // of a node other than this one. The next flush then covers only the puts since.
  std::erase_if(unflushed_, [&](const auto& known) {
    return known.second.reported_lost ||
           (known.second.reported_away && known.first != pool.endpoint());
  });
  Unflushed& unflushed =
      unflushed_.try_emplace(pool.endpoint(), Unflushed{boot_id, receipt}).first->second;
  if (unflushed.boot_id == boot_id) {
    unflushed.receipt.ticket = std::max(unflushed.receipt.ticket, receipt.ticket);
    unflushed.receipt.losses = std::min(unflushed.receipt.losses, receipt.losses);
  }
  unflushed.reported_away = false;
  unflushed.serial = ++puts_;
}

Durability::Outcome Durability::flush_on(ConnectionPool& pool,
                                         const std::optional<Unflushed>& unflushed,
                                         Steady::time_point deadline) {
  Outcome outcome = Outcome::kUnsynced;
  const Status status = pool.with_connection(deadline, [&](Connection& connection) {
    if (unflushed && unflushed->boot_id != connection.welcome().boot_id) outcome = Outcome::kLost;
    while (outcome == Outcome::kUnsynced && Steady::now() < deadline) {
      const auto reply = connection.ask<wire::Flushed>(
          wire::Flush{connection.timeout_ms(), unflushed ? unflushed->receipt.ticket : 0});
      if (reply.state == FlushState::kSynced) outcome = Outcome::kSynced;
      if (unflushed && reply.losses != unflushed->receipt.losses) outcome = Outcome::kLost;
      if (reply.state != FlushState::kProgressing) return;
    }
  });
  return status == Status::kUnavailable ? Outcome::kAway : outcome;
}

bool Durability::flush(ClusterClient& cluster, Steady::time_point deadline) {
  const auto peers = cluster.peers(deadline);
  const auto to_flush = [this] {
    const MutexLock lock(mutex_);
    return unflushed_;
  }();
  if (to_flush.empty()) {
    return std::ranges::any_of(*peers, [&](const Peer& peer) {
      return flush_on(*peer.pool, std::nullopt, deadline) == Outcome::kSynced;
    });
  }

  bool synced = true;
  for (const auto& [endpoint, unflushed] : to_flush) {
    const auto peer =
        std::ranges::find(*peers, endpoint, [](auto& p) { return p.pool->endpoint(); });
    const Outcome outcome =
        peer == peers->end() ? Outcome::kAway : flush_on(*peer->pool, unflushed, deadline);
    synced = synced && outcome == Outcome::kSynced;
    const MutexLock again(mutex_);
    const auto now = unflushed_.find(endpoint);
    if (now == unflushed_.end()) continue;
    const bool unchanged = now->second.serial == unflushed.serial;
    now->second.reported_lost = now->second.reported_lost || outcome == Outcome::kLost;
    now->second.reported_away = outcome == Outcome::kAway && unchanged;
    if (outcome == Outcome::kSynced && unchanged) unflushed_.erase(now);
  }
  return synced;
}

}  // namespace ctxmem
