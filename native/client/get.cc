#include "client/get.h"

namespace ctxmem {

void GetCall::plan(ClusterClient& cluster) {
  peers_ = cluster.peers(target_.deadline);
  if (peers_->size() == 1) return batch_for(peers_->front().pool).add({0, sizes_.size()});
  untried_ = peek_all(*peers_, target_.space, target_.keys, target_.deadline);
  if (std::ranges::all_of(untried_, &std::vector<bool>::empty)) return;
  std::ranges::fill(statuses_, Status::kMissing);
  assign(blocks_per_window(cluster.parallelism()));
}

void GetCall::plan_again(ClusterClient& cluster, const std::deque<NodeBatch>& ended) {
  for (size_t node = 0; node < untried_.size(); ++node) {
    const auto batch = std::ranges::find(ended, (*peers_)[node].pool, &NodeBatch::pool);
    if (batch != ended.end() && batch->stopped != Status::kOk) untried_[node].clear();
  }
  assign(blocks_per_window(cluster.parallelism()));
}

// Gives each block that has not arrived to a node that has it and has not been tried for it.
void GetCall::assign(size_t window) {
  static std::atomic<size_t> turn = 0;
  std::vector<std::pair<bool, ptrdiff_t>> preference;
  preference.reserve(untried_.size());
  for (size_t node = 0; node < untried_.size(); ++node) {
    preference.emplace_back(!(*peers_)[node].behind, std::ranges::count(untried_[node], true));
  }
  const auto open = [&](size_t node, size_t block) {
    return block < untried_[node].size() && untried_[node][block] &&
           statuses_[block] != Status::kOk && statuses_[block] != Status::kBusy;
  };
  std::vector<size_t> best;
  for (size_t block = 0, next = turn++; !untried_.empty() && block < statuses_.size();) {
    best.clear();
    for (size_t node = 0; node < untried_.size(); ++node) {
      if (!open(node, block) || (!best.empty() && preference[node] < preference[best[0]])) continue;
      if (!best.empty() && preference[best[0]] < preference[node]) best.clear();
      best.push_back(node);
    }
    if (best.empty()) {
      ++block;
      continue;
    }
    const size_t node = best[next++ % best.size()];
    NodeBatch& batch = batch_for((*peers_)[node].pool);
    for (const size_t end = block + window; block < end && open(node, block); ++block) {
      batch.add({block, block + 1});
      untried_[node][block] = false;
      statuses_[block] = kPending;
    }
  }
}

void GetCall::transfer(NodeBatch& batch, Connection& connection) {
  const size_t window = blocks_per_window(connection.welcome().connections);
  for (size_t first = 0, end = 0; going(batch);) {
    if (first == end) {
      const MutexLock lock(batch.mutex);
      if (batch.ranges.empty()) return;
      first = batch.ranges.front().first;
      end = std::min(first + window, batch.ranges.front().end);
      batch.advance(end - first);
    }
    const uint32_t timeout_ms = skip_cold_ ? 0 : connection.timeout_ms();
    wire::Blocks reply;
    try {
      reply = connection.get({target_.space, timeout_ms, keys(first, end - first), {}, span_},
                             layout_, first);
    } catch (const Refusal& refusal) {
      if (is_eviction(refusal)) batch.add({first, end});
      throw;
    }
    std::ranges::copy(reply.statuses, &statuses_[first]);
    std::ranges::copy(reply.sizes, &sizes_[first]);
    first += reply.statuses.size();
    if (std::ranges::count(reply.statuses, Status::kBusy) > 0) skip_cold_ = true;
  }
}

}  // namespace ctxmem
