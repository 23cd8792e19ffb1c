#include "simulate/pool_simulator.h"

#include "routing/search.h"

namespace ctxmem {
namespace {

constexpr std::string_view kPoolSpace = "pool";
constexpr size_t kKeysPerPut = 4096;

}  // namespace

PoolSimulator::PoolSimulator(const Settings& settings)
    : settings_(settings), pool_(kPoolSpace, make_stores()) {}

std::vector<std::unique_ptr<Store>> PoolSimulator::make_stores() {
  std::vector<std::unique_ptr<Store>> stores(settings_.nodes);
  for (auto& store : stores) {
    store = std::make_unique<Store>(
        Store::Settings{.capacity = settings_.blocks_per_node * Arena::kGranule,
                        .max_blocks = 2 * settings_.blocks_per_node + 2},
        [this] { return now_ms_; });
  }
  return stores;
}

size_t PoolSimulator::stored_prefix(Keys keys) {
  size_t prefix = 0;
  for (size_t node = 0, in_vain = 0; in_vain < settings_.nodes && prefix < keys.size(); ++in_vain) {
    node = (node + 1) % settings_.nodes;
    Store& store = pool_.store(node);
    if (pool_.members[node].id == 0) continue;
    if (store.peek(kPoolSpace, keys.subspan(prefix, 1))[0] != Status::kOk) continue;
    prefix += leading_hits(store.presence(kPoolSpace, keys.subspan(prefix), Store::Query::kPeek));
    in_vain = 0;
  }
  return prefix;
}

void PoolSimulator::put(Store& store, Keys keys, size_t first, size_t end) {
  const std::vector<uint32_t> sizes(std::min(kKeysPerPut, keys.size()), Arena::kGranule);
  while (first < end) {
    const size_t count = std::min(end - first, kKeysPerPut);
    const auto parent = first > 0 ? std::optional(keys[first - 1]) : std::nullopt;
    Reservation reservation = store.reserve(
        {kPoolSpace, {}, true, parent, keys.subspan(first, count), std::span(sizes).first(count)},
        {});
    store.commit(reservation);
    first += reservation.count();
  }
}

PoolSimulator::Outcome PoolSimulator::play(uint64_t time_ms, Keys keys) {
  now_ms_ = std::max(now_ms_, time_ms + 1);
  const size_t stored = stored_prefix(keys);
  pool_.reached.clear();
  Search search(pool_, {keys, Arena::kGranule, settings_.block_tokens, settings_.replicas});
  const size_t prefix = search.prefix();
  const ChainLocation location = search.plan();
  search.announce(location);

  size_t got = 0;
  for (bool progress = true; got < prefix && std::exchange(progress, false);) {
    for (const ChainLocation::Extent& holder : location.holders) {
      const size_t end = std::min<size_t>(holder.end, prefix);
      for (; holder.first <= got && got < end; progress = true) {
        got += pool_.reach(holder.node)->read(kPoolSpace, keys.subspan(got, end - got)).count();
      }
    }
  }
  for (const ChainLocation::Extent& target : location.targets) {
    const size_t end = std::min<size_t>(target.end, keys.size());
    if (end <= prefix) continue;
    Store& store = *pool_.reach(target.node);
    if (target.first < prefix && std::ranges::count(location.receivers, target.node) > 0) {
      const auto has = store.presence(kPoolSpace, keys.subspan(target.first), Store::Query::kPeek);
      put(store, keys, target.first + leading_hits(has), prefix);
    }
    put(store, keys, std::max<size_t>(target.first, prefix), end);
  }
  return {static_cast<int64_t>(got), static_cast<int64_t>(stored), std::ssize(pool_.reached)};
}

}  // namespace ctxmem
