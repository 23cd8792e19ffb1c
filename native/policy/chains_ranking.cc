// How Chains ranks what it knows, finds the least valued chain, and keeps its model fitted.
#include <algorithm>
#include <cmath>
#include <limits>

#include "policy/chains.h"
#include "policy/grades.h"

namespace ctxmem {
namespace {

constexpr double kRecurrentBonus = 4;
// Traffic that returns faster than this comes from a tool that loops, not from an engine.
constexpr double kLeastGapToDeclineMs = 100;
// A fit looks at the open intervals of at most this many chains, evenly spread over the table.
constexpr size_t kSampledChains = 65536;
constexpr size_t kSampledAtOnce = 512;

}  // namespace

Priority Chains::idle_priority(const Chain& chain) {
  const IdleInterval interval = chain.hinted.value_or(chain.interval);
  return {2 * interval.kind + (chain.recurrent ? 1 : 0), interval.since_ms, chain.serial, chain.id};
}

void Chains::publish(const Chain& chain) {
  if (learnt() && !chain.busy) return cache_.set_priority(idle_priority(chain));
  // Until the model has learnt, all chains are of one kind, and go in the order of their last use.
  const uint32_t grade = learnt() ? kBusyGrade : static_cast<uint32_t>(chain.recurrent);
  cache_.set_priority({grade, chain.busy_ms, chain.used, chain.id});
}

double Chains::worth(uint32_t grade, uint32_t bin) const {
  return model_.worths(grade / 2).by_bin[bin] * (grade % 2 == 1 ? kRecurrentBonus : 1);
}

// A lookup need not be followed by a get or a put. So its protection ends after a time, or once
// puts have written half of the arena.
void Chains::end_overdue_requests(const Ranking& ranking) {
  for (size_t ended = 0; ended < StoreLock::kStep; ++ended) {
    const Priority* busy = ranking.oldest(kBusyGrade);
    if (busy == nullptr) return;
    Chain& chain = *find(busy->chain);
    if (now_ms_ - chain.busy_ms < kServingMs && put_bytes_ - chain.busy_bytes < dram_bytes_ / 2) {
      return;
    }
    set_busy(chain, false);
  }
}

// Looks for a chain that is worth less than `least` in the age bins [first, end) of one grade. It
// tries the least valued bin first, so that most bins are ruled out without a search of the tree.
void Chains::search_bins(const Ranking::Grade& priorities, uint32_t grade, uint32_t first,
                         uint32_t end, Candidate& least) const {
  if (first >= end) return;
  const uint32_t bin = model_.worths(grade / 2).least_bin(first, end);
  if (worth(grade, bin) > least.worth) return;

  // The oldest chain in this bin, or else in the nearest younger one that has any.
  const uint64_t too_old = ReturnModel::age_of(bin + 1);
  const auto found = priorities.lower_bound({grade, now_ms_ + 1 - std::min(too_old, now_ms_ + 1)});
  if (found != priorities.end()) {
    const uint32_t found_bin = bin_of(*found);
    least = std::min(least, {worth(grade, found_bin), found->serial, found->chain});
    if (found_bin == bin) return;
    search_bins(priorities, grade, first, found_bin, least);
  }
  search_bins(priorities, grade, bin + 1, end, least);
}

ChainId Chains::least(const Ranking& ranking, bool for_own_put) {
  end_overdue_requests(ranking);
  if (ranking.empty()) return kNoChain;  // only chains without blocks were ranked
  if (learnt() && model_.stale(size())) fit_due_ = true;

  const Priority* busy = ranking.oldest(kBusyGrade);
  Candidate least{std::numeric_limits<double>::infinity(), 0, busy ? busy->chain : kNoChain};
  // The oldest chains come first, since the least of them rules out most searches of a tree.
  for (const auto& [grade, priorities] : ranking.grades()) {
    if (grade == kBusyGrade || priorities.empty()) continue;
    const Priority& oldest = *priorities.begin();
    least = std::min(least, {worth(grade, bin_of(oldest)), oldest.serial, oldest.chain});
  }
  for (const auto& [grade, priorities] : ranking.grades()) {
    if (grade == kBusyGrade || priorities.empty()) continue;
    search_bins(priorities, grade, 0, bin_of(*priorities.begin()), least);
  }

  Chain* incoming = for_own_put ? find(declinable_) : nullptr;
  if (incoming == nullptr || !learnt() || std::isinf(least.worth) ||
      usual_log_gap_ < std::log2(kLeastGapToDeclineMs)) {
    return least.chain;
  }
  const Priority priority = idle_priority(*incoming);
  incoming->declined = worth(priority.grade, bin_of(priority)) < least.worth;
  return incoming->declined ? kNoChain : least.chain;
}

PolicySnapshot Chains::snapshot(StoreLock& store_lock) {
  PolicySnapshot snapshot;
  size_t slots = 0;
  {
    const PolicyLock lock(store_lock);
    snapshot = {returns_, usual_log_gap_, model_.usual_span(), model_.observations(now_ms_)};
    slots = chains_.size();
  }
  // An odd stride does not fall into step with the ranks of an engine, which make chains in turn.
  const size_t stride = (slots - 1) / kSampledChains | 1;
  std::vector<IdleInterval> open;
  open.reserve(2 * kSampledAtOnce);
  for (size_t slot = kFirstChainSlot; slot < slots; open.clear()) {
    {
      const PolicyLock lock(store_lock);
      for (; slot < slots && open.size() < kSampledAtOnce; slot += stride) {
        open.push_back(chains_[slot].interval);
        if (chains_[slot].hinted) open.push_back(*chains_[slot].hinted);
      }
    }
    snapshot.observations.add_open(open, static_cast<double>(stride));
  }
  return snapshot;
}

void Chains::learn_if_due(StoreLock& store_lock) {
  if (!fit_due_) return;
  {
    const PolicyLock lock(store_lock);
    if (!fit_due_.exchange(false)) return;
    model_.mark_fitted();
  }
  ReturnModel::Worths worths = snapshot(store_lock).observations.fit();
  const PolicyLock lock(store_lock);
  model_.swap_worths(worths);
}

void Chains::restore(StoreLock& store_lock, const PolicySnapshot& snapshot) {
  ReturnModel::Worths worths = snapshot.observations.fit();
  const PolicyLock lock(store_lock);
  returns_ = snapshot.returns;
  usual_log_gap_ = snapshot.usual_log_gap;
  model_.restore(snapshot.observations.by_kind, snapshot.usual_span);
  unranked_below_ = chains_.size();
  if (learnt()) model_.swap_worths(worths);
}

}  // namespace ctxmem
