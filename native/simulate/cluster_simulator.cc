#include "simulate/cluster_simulator.h"

#include "routing/search.h"

namespace ctxmem {
namespace {

constexpr std::string_view kClusterSpace = "cluster";
constexpr size_t kKeysPerPut = 4096;

}  // namespace

ClusterSimulator::ClusterSimulator(const Settings& settings)
    : settings_(settings), cluster_(kClusterSpace, make_stores()) {}

std::vector<std::unique_ptr<Store>> ClusterSimulator::make_stores() {
  std::vector<std::unique_ptr<Store>> stores(settings_.nodes);
  for (auto& store : stores) {
    store = std::make_unique<Store>(
        Store::Settings{.capacity = settings_.blocks_per_node * Arena::kGranule,
                        .max_blocks = 2 * settings_.blocks_per_node + 2},
        [this] { return now_ms_; });
  }
  return stores;
}

size_t ClusterSimulator::stored_prefix(Keys keys) {
  size_t prefix = 0;
  for (size_t node = 0, in_vain = 0; in_vain < settings_.nodes && prefix < keys.size(); ++in_vain) {
    node = (node + 1) % settings_.nodes;
    Store& store = cluster_.store(node);
    if (cluster_.members[node].id == 0) continue;
    if (store.peek(kClusterSpace, keys.subspan(prefix, 1))[0] != Status::kOk) continue;
    prefix +=
        leading_hits(store.presence(kClusterSpace, keys.subspan(prefix), Store::Query::kPeek));
    in_vain = 0;
  }
  return prefix;
}

void ClusterSimulator::put(Store& store, Keys keys, size_t first, size_t end) {
  const std::vector<uint32_t> sizes(std::min(kKeysPerPut, keys.size()), Arena::kGranule);
  while (first < end) {
    const size_t count = std::min(end - first, kKeysPerPut);
    const auto parent = first > 0 ? std::optional(keys[first - 1]) : std::nullopt;
    Reservation reservation = store.reserve({kClusterSpace,
                                             {},
                                             true,
                                             parent,
                                             keys.subspan(first, count),
                                             std::span(sizes).first(count)},
                                            {});
    store.commit(reservation);
    first += reservation.count();
  }
}

ClusterSimulator::Outcome ClusterSimulator::play(uint64_t time_ms, Keys keys) {
  now_ms_ = std::max(now_ms_, time_ms + 1);
  const size_t stored = stored_prefix(keys);
  cluster_.reached.clear();
  Search search(cluster_, {keys, Arena::kGranule, settings_.block_tokens, settings_.replicas});
  const size_t prefix = search.prefix();
  const ChainLocation location = search.plan();
  search.announce(location);

  size_t got = 0;
  for (bool progress = true; got < prefix && std::exchange(progress, false);) {
    for (const ChainLocation::Extent& holder : location.holders) {
      const size_t end = std::min<size_t>(holder.end, prefix);
      for (; holder.first <= got && got < end; progress = true) {
        got +=
            cluster_.reach(holder.node)->read(kClusterSpace, keys.subspan(got, end - got)).count();
      }
    }
  }
  for (const ChainLocation::Extent& target : location.targets) {
    const size_t end = std::min<size_t>(target.end, keys.size());
    if (end <= prefix) continue;
    Store& store = *cluster_.reach(target.node);
    if (target.first < prefix && std::ranges::count(location.receivers, target.node) > 0) {
      const auto has =
          store.presence(kClusterSpace, keys.subspan(target.first), Store::Query::kPeek);
      put(store, keys, target.first + leading_hits(has), prefix);
    }
    put(store, keys, std::max<size_t>(target.first, prefix), end);
  }
  return {static_cast<int64_t>(got), static_cast<int64_t>(stored), std::ssize(cluster_.reached)};
}

}  // namespace ctxmem
