// The Store's query for presence: which of these blocks it has, and why it lacks the others.
#include "store/store.h"

namespace ctxmem {
namespace {

// After this many unknown keys in a row, the rest of a chain is taken to be new.
constexpr size_t kLongestGap = 16;

std::vector<Status> statuses_of(std::span<const LookupOutcome> outcomes) {
  std::vector<Status> statuses(outcomes.size());
  std::ranges::transform(outcomes, statuses.begin(), status_of);
  return statuses;
}

}  // namespace

// What a query finds under the ReadLock, and what it leaves to be done under the other two.
struct Store::Scan {
  std::vector<LookupOutcome> outcomes;
  UseBatch uses;
  size_t prefix = 0;  // the keys before the first that a put is to bring
  size_t used = 0;
  std::vector<EntryRef> to_prefetch{};
  std::vector<EntryId> expired{};
};

bool Store::any_stored(std::string_view space, Keys keys) {
  bool found = false;
  UseBatch none(catalog_);
  ReadLock lock(core_.lock);
  find_each(lock, none, space, keys, [&](size_t, EntryId id) READS_INDEX {
    found = catalog_.index[id].stored();
    return !found;
  });
  return found;
}

// The loop runs for each key of each lookup, where any call shows in the time.
[[gnu::flatten]] void Store::scan(std::string_view space, Keys keys, Query query, ChainId chain,
                                  Scan& out) {
  const uint64_t now = core_.clock();
  const uint64_t stamp = catalog_.ghosts.stamp_of(space);
  const bool chained = query != Query::kEach && query != Query::kPeek;
  // These are not kept in `out` meanwhile, so that they can stay in registers.
  const std::span<LookupOutcome> outcomes = out.outcomes;
  size_t prefix = 0;
  size_t used = 0;
  size_t gap = 0;
  ReadLock lock(core_.lock);
  // With no budget the sizes are not read, and those of blocks without a cold copy lie elsewhere.
  const bool prefetches = prefetch_on_lookup_ && !catalog_.segments.empty();
  PrefetchBudget budget(prefetches ? catalog_.arena.capacity() : 0);
  find_each(lock, out.uses, space, keys, [&](size_t i, EntryId id) READS_INDEX {
    if (id == kNoEntry && chained && gap >= kLongestGap) return query != Query::kPrefix;
    Entry& entry = catalog_.index[id];
    const LookupOutcome outcome = outcomes[i] = catalog_.outcome_of(entry, stamp, keys[i], now);
    gap = outcome == LookupOutcome::kNeverStored ? gap + 1 : 0;
    if (outcome == LookupOutcome::kExpired && entry.stored()) out.expired.push_back(id);
    const bool leading = prefix == i || query == Query::kStriped;
    if (!is_hit(outcome) || query == Query::kPeek || (chained && !leading)) return true;
    entry.chain.update(chain);
    out.uses.add(id, entry, now);
    ++used;
    prefix = leading ? i + 1 : prefix;
    if (leading && budget.wants(catalog_.index, entry)) {
      out.to_prefetch.emplace_back(catalog_.index, id);
    }
    return true;
  });
  out.prefix = prefix;
  out.used = used;
}

std::vector<LookupOutcome> Store::presence(std::string_view space, Keys keys, Query query) {
  Scan found{std::vector(keys.size(), LookupOutcome::kNeverStored), UseBatch(catalog_)};
  if (query == Query::kPeek) {
    scan(space, keys, query, kNoChain, found);
    expire(found.expired);
    return std::move(found.outcomes);
  }

  const Chains::Request request = catalog_.chains.recognise(space, keys);
  const bool by_head = (query == Query::kPrefix || query == Query::kChain) && !keys.empty();
  const bool known = any_stored(space, by_head ? keys.first(1) : keys);
  ChainId chain = kNoChain;
  {
    const PolicyLock lock(core_.lock);
    chain = catalog_.chains.ask(request, known, core_.clock());
  }
  scan(space, keys, query, chain, found);
  LookupLog* log = nullptr;
  {
    PolicyLock lock(core_.lock);
    found.uses.apply(lock);
    catalog_.chains.answered(chain, found.used, keys.subspan(found.prefix));
    for (const EntryRef& block : found.to_prefetch) {
      if (block.is_still_stored(catalog_.index) && !catalog_.index[block.id].resident()) {
        core_.loads.prefetch(block.id);
      }
      lock.step();
    }
    core_.wake_tier_readers();
    log = &account_of(space).lookup_log;
  }
  expire(found.expired);
  log_lookup(*log, space, keys, found.outcomes, found.used, query);
  return std::move(found.outcomes);
}

void Store::count_lookups(std::string_view tenant, const OutcomeCounts& counts) {
  const PolicyLock lock(core_.lock);
  catalog_.tenants[catalog_.tenants.named(tenant)].traffic.lookups += counts;
}

size_t Store::lookup(std::string_view space, Keys keys) {
  const std::vector<LookupOutcome> outcomes = presence(space, keys, Query::kPrefix);
  count_lookups(catalog_.tenants.name_in(space), OutcomeCounts::of(outcomes, true));
  return leading_hits(outcomes);
}

std::vector<Status> Store::exists(std::string_view space, Keys keys) {
  const std::vector<LookupOutcome> outcomes = presence(space, keys, Query::kEach);
  count_lookups(catalog_.tenants.name_in(space), OutcomeCounts::of(outcomes, false));
  return statuses_of(outcomes);
}

std::vector<Status> Store::peek(std::string_view space, Keys keys) {
  return statuses_of(presence(space, keys, Query::kPeek));
}

}  // namespace ctxmem
