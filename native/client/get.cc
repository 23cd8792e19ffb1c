#include "client/get.h"

namespace ctxmem {

void GetCall::plan(Fleet& fleet) {
  peers_ = fleet.peers(target_.deadline);
  if (peers_->size() == 1) return leg_to(peers_->front().link).ranges.push_back({0, sizes_.size()});
  untried_ = peek_all(*peers_, target_.space, target_.keys, target_.deadline);
  if (std::ranges::all_of(untried_, &std::vector<bool>::empty)) return;
  std::ranges::fill(statuses_, Status::kMissing);
  assign(blocks_per_window(fleet.lanes()));
}

void GetCall::plan_again(Fleet& fleet, const std::deque<Leg>& ended) {
  for (size_t node = 0; node < untried_.size(); ++node) {
    const auto leg = std::ranges::find(ended, (*peers_)[node].link, &Leg::link);
    if (leg != ended.end() && leg->stopped != Status::kOk) untried_[node].clear();
  }
  assign(blocks_per_window(fleet.lanes()));
}

// Gives each block that has not arrived to a node that has it and has not been tried for it.
void GetCall::assign(size_t window) {
  static std::atomic<size_t> turn = 0;
  std::vector<std::pair<bool, ptrdiff_t>> merit;
  merit.reserve(untried_.size());
  for (size_t node = 0; node < untried_.size(); ++node) {
    merit.emplace_back(!(*peers_)[node].behind, std::ranges::count(untried_[node], true));
  }
  const auto open = [&](size_t node, size_t block) {
    return block < untried_[node].size() && untried_[node][block] &&
           statuses_[block] != Status::kOk && statuses_[block] != Status::kBusy;
  };
  std::vector<size_t> best;
  for (size_t block = 0, next = turn++; !untried_.empty() && block < statuses_.size();) {
    best.clear();
    for (size_t node = 0; node < untried_.size(); ++node) {
      if (!open(node, block) || (!best.empty() && merit[node] < merit[best[0]])) continue;
      if (!best.empty() && merit[best[0]] < merit[node]) best.clear();
      best.push_back(node);
    }
    if (best.empty()) {
      ++block;
      continue;
    }
    const size_t node = best[next++ % best.size()];
    Leg& leg = leg_to((*peers_)[node].link);
    for (const size_t end = block + window; block < end && open(node, block); ++block) {
      leg.add(block);
      untried_[node][block] = false;
      statuses_[block] = kPending;
    }
  }
}

void GetCall::drain(Leg& leg, Lane& lane) {
  const size_t window = blocks_per_window(lane.welcome().lanes);
  for (size_t first = 0, end = 0; going(leg);) {
    if (first == end) {
      const std::lock_guard lock(leg.mutex);
      if (leg.ranges.empty()) return;
      first = leg.ranges.front().first;
      end = std::min(first + window, leg.ranges.front().end);
      leg.advance(end - first);
    }
    const uint32_t timeout_ms = impatient_ ? 0 : lane.timeout_ms();
    const wire::Blocks reply =
        lane.get({target_.space, timeout_ms, keys(first, end - first), {}, span_}, layout_, first);
    std::ranges::copy(reply.statuses, &statuses_[first]);
    std::ranges::copy(reply.sizes, &sizes_[first]);
    first += reply.statuses.size();
    if (std::ranges::count(reply.statuses, Status::kBusy) > 0) impatient_ = true;
  }
}

}  // namespace ctxmem
