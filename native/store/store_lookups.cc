// The Store's answers to "do you have these?", and why not.
#include "store/store.h"

namespace ctxmem {
namespace {

// So that an early miss is cheap, and entries are used while they are in the cache.
constexpr size_t kStride = 256;
// After this many unknown keys in a row, the rest of a chain is taken to be new.
constexpr size_t kLongestGap = 16;
constexpr size_t kMaxInterests = 256;

}  // namespace

size_t Store::lookup(std::string_view space, Keys keys) {
  const Lock lock(mutex_);
  const std::vector<LookupOutcome> outcomes = seek_prefix(space, keys, false);
  account_of(space).traffic.lookups += OutcomeCounts::of(outcomes, true);
  return leading_hits(outcomes);
}

std::vector<Status> Store::exists(std::string_view space, Keys keys) {
  const Lock lock(mutex_);
  const std::vector<LookupOutcome> outcomes = seek_each(space, keys);
  account_of(space).traffic.lookups += OutcomeCounts::of(outcomes, false);
  std::vector<Status> statuses(outcomes.size());
  std::ranges::transform(outcomes, statuses.begin(), status_of);
  return statuses;
}

std::vector<LookupOutcome> Store::seek(std::string_view space, Keys keys, bool prefix) {
  const Lock lock(mutex_);
  return prefix ? seek_prefix(space, keys, true) : seek_each(space, keys);
}

void Store::count_lookups(std::string_view tenant, const OutcomeCounts& counts) {
  const Lock lock(mutex_);
  catalog_.tenants[catalog_.tenants.named(tenant)].traffic.lookups += counts;
}

std::vector<Status> Store::peek(std::string_view space, Keys keys) {
  std::vector<Status> statuses;
  statuses.reserve(keys.size());
  const Lock lock(mutex_);
  const uint64_t now = clock_();
  for (const EntryId id : find_all(space, keys)) {
    statuses.push_back(catalog_.available(id, now) ? Status::kOk : Status::kMissing);
  }
  return statuses;
}

std::vector<LookupOutcome> Store::seek_prefix(std::string_view space, Keys keys, bool to_the_end) {
  const uint64_t now = clock_();
  const uint64_t stamp = catalog_.ghosts.stamp_of(space);
  std::vector<LookupOutcome> outcomes(keys.size(), LookupOutcome::kNeverStored);
  size_t found = 0;
  size_t gap = 0;
  ChainId chain = kNoChain;
  size_t budget = prefetch_on_lookup_ ? faults_.prefetch_budget() : 0;
  for (size_t first = 0; first < keys.size() && (to_the_end || gap < kLongestGap);
       first += kStride) {
    const Keys stride = keys.subspan(first, std::min(kStride, keys.size() - first));
    const std::vector<EntryId> ids = find_all(space, stride);
    if (first == 0) chain = catalog_.chains.ask(space, keys, catalog_.index[ids[0]].stored(), now);
    size_t at = first;
    for (; at == found && at - first < ids.size(); ++at, ++found) {
      const EntryId id = ids[at - first];
      if (!catalog_.use(id, chain, now)) break;
      outcomes[at] = catalog_.place_of(id);
      faults_.prefetch(id, budget);
    }
    for (; at - first < ids.size(); ++at) {
      if (ids[at - first] == kNoEntry && gap >= kLongestGap) continue;
      outcomes[at] = catalog_.outcome_of(ids[at - first], stamp, keys[at], now);
      gap = outcomes[at] == LookupOutcome::kNeverStored ? gap + 1 : 0;
    }
  }
  catalog_.chains.answered(chain, found, keys.subspan(found));
  note_interest(space, keys.size(), found);
  note_turn(space, keys, outcomes);
  wake_readers();
  return outcomes;
}

std::vector<LookupOutcome> Store::seek_each(std::string_view space, Keys keys) {
  const uint64_t now = clock_();
  const uint64_t stamp = catalog_.ghosts.stamp_of(space);
  const std::vector<EntryId> ids = find_all(space, keys);
  const auto stored = [&](EntryId id) { return catalog_.index[id].stored(); };
  const ChainId chain = catalog_.chains.ask(space, keys, std::ranges::any_of(ids, stored), now);
  std::vector<LookupOutcome> outcomes(keys.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    outcomes[i] = catalog_.use(ids[i], chain, now)
                      ? catalog_.place_of(ids[i])
                      : catalog_.outcome_of(ids[i], stamp, keys[i], now);
  }
  const size_t found = std::ranges::count_if(outcomes, is_hit);
  const size_t prefix = leading_hits(outcomes);
  size_t budget = prefetch_on_lookup_ ? faults_.prefetch_budget() : 0;
  for (const EntryId id : std::span(ids).first(prefix)) faults_.prefetch(id, budget);
  wake_readers();
  catalog_.chains.answered(chain, found, keys.subspan(prefix));
  note_interest(space, keys.size(), found);
  note_turn(space, keys, outcomes);
  return outcomes;
}

void Store::note_interest(std::string_view space, size_t asked, size_t found) {
  Interests& interests = account_of(space).interests;
  auto known = interests.find(space);
  if (known == interests.end()) {
    if (interests.size() == kMaxInterests) {
      interests.erase(std::ranges::min_element(
          interests, {}, [](const auto& named) { return named.second.last_ms; }));
    }
    known = interests.emplace(space, Interest{}).first;
  }
  known->second = {known->second.asked + asked, known->second.found + found, clock_()};
}

Interests Store::interests() {
  const Lock lock(mutex_);
  Interests all;
  for (const auto& [tenant, id] : catalog_.tenants.all()) {
    all.insert(catalog_.tenants[id].interests.begin(), catalog_.tenants[id].interests.end());
  }
  return all;
}

}  // namespace ctxmem
