#include "client/put.h"

#include "client/conversion.h"
#include "client/packing.h"
#include "client/remote_cluster.h"

namespace ctxmem {

void InflightPuts::begin(const Name& name, std::shared_future<Pools> pools) {
  const MutexLock lock(mutex_);
  under_way_[name] = std::move(pools);
}

void InflightPuts::end(const Name& name) {
  const MutexLock lock(mutex_);
  under_way_.erase(name);
}

std::optional<std::shared_future<InflightPuts::Pools>> InflightPuts::find(const Name& name) {
  const MutexLock lock(mutex_);
  const auto found = under_way_.find(name);
  return found == under_way_.end() ? std::nullopt : std::optional(found->second);
}

PutCall::PutCall(Target target, Layout layout, Options options, Durability& durability,
                 std::shared_ptr<InflightPuts> inflight_puts)
    : Transfer(std::move(target), std::move(layout)),
      options_(std::move(options)),
      durability_(durability),
      inflight_puts_(std::move(inflight_puts)) {
  sizes_ = std::move(options_.sizes);
  sizes_.resize(target_.keys.size(), target_.block_bytes);
  if (!options_.chain || target_.keys.empty()) return;
  if (options_.parent) parent_put_ = inflight_puts_->find({target_.space, *options_.parent});
  inflight_puts_->begin({target_.space, target_.keys.back()}, going_to_.emplace().get_future());
}

void PutCall::finishing() {
  failed_.clear();  // A finished call may outlive its client, and a pool must not.
  if (going_to_) going_to_->set_value({});
  if (options_.chain) inflight_puts_->end({target_.space, target_.keys.back()});
}

void PutCall::plan(ClusterClient& cluster) {
  const auto peers = cluster.peers(target_.deadline);
  InflightPuts::Pools pools;
  if (peers->size() == 1) {
    batch_for(peers->front().pool).add({0, sizes_.size()});
  } else {
    const InflightPuts::Pools ahead = wait_for_parent_put(cluster.timeout());
    if (options_.chain && RemoteCluster::can_search(*peers, sizes_.size() + 1)) {
      std::optional<ChainLocation> location = cached_location(cluster, *peers);
      if (location) pools = follow(*location, *peers);
      if (pools.empty() && ahead.empty()) {
        location = search(cluster, *peers);
        if (location) pools = follow(*location, *peers);
      }
    }
    for (const auto& before : pools.empty() ? ahead : InflightPuts::Pools()) {
      if (const auto pool = before.lock()) {
        batch_for(pool).add({0, sizes_.size()});
        pools.push_back(pool);
      }
    }
    if (pools.empty()) pools = place(*peers);
    if (all_stored_) pools.clear();
  }
  if (going_to_) std::exchange(going_to_, {})->set_value(pools);
}

// The blocks that were meant for a node that has died, or is being drained, go to another node.
void PutCall::plan_again(ClusterClient& cluster, const std::deque<NodeBatch>& ended) {
  const auto failed = [](const NodeBatch& batch) { return batch.stopped != Status::kOk; };
  const bool left = std::ranges::any_of(
      statuses_, [](Status status) { return status == kPending || status == Status::kBusy; });
  if (!failed_.empty() || std::ranges::none_of(ended, failed)) return;
  cluster.locations.forget(RemoteCluster::owner_of(target_.space), target_.keys);
  if (!left && options_.replicas == 1) return;
  for (const NodeBatch& batch : ended) {
    if (failed(batch)) failed_.push_back(batch.pool);
  }
  if (const auto peers = cluster.peers(target_.deadline); peers->size() > 1) place(*peers);
}

// Returns the nodes that the put of this one's parent goes to, if it is still under way.
InflightPuts::Pools PutCall::wait_for_parent_put(Millis timeout) {
  const auto limit = std::min(target_.deadline, Steady::now() + timeout);
  if (!parent_put_ || parent_put_->wait_until(limit) != std::future_status::ready) return {};
  return parent_put_->get();
}

std::optional<ChainLocation> PutCall::cached_location(ClusterClient& cluster, const Peers& peers) {
  auto placed = cluster.locations.for_put(RemoteCluster::owner_of(target_.space), options_.parent,
                                          target_.keys, options_.replicas, options_.label);
  if (!placed) return std::nullopt;
  if (!placed->to_advertise.empty()) {
    RemoteCluster members(peers, target_.space, target_.deadline);
    advertise(members, placed->to_advertise, placed->first_new, placed->nodes);
  }
  return std::move(placed->location);
}

// For a put that no lookup of this client's has gone before.
std::optional<ChainLocation> PutCall::search(ClusterClient& cluster, const Peers& peers) {
  std::vector<Key> chain = target_.keys;
  if (options_.parent) chain.insert(chain.begin(), *options_.parent);
  RemoteCluster members(peers, target_.space, target_.deadline);
  Search::Request request = members.request(chain);
  request.replicas = options_.replicas;
  request.intent = Intent::kPeek;
  request.from_start = !options_.parent;
  Search search(members, request);
  // A parent that is still being written is no hit, but the put must go where it goes.
  if (options_.parent && search.prefix() == 0) return std::nullopt;
  ChainLocation location = search.plan();
  cluster.locations.add(members.owner(), chain, location, options_.replicas, request.from_start);
  search.announce(location);
  return cached_location(cluster, peers);
}

// Returns the nodes of the last block. It adds no batch, and returns none, if a node has gone or
// cannot be given the prefix.
InflightPuts::Pools PutCall::follow(const ChainLocation& location, const Peers& peers) {
  const size_t count = sizes_.size();
  const auto gone = [&](const ChainLocation::Extent& target) {
    return target.first < count && peer_with(peers, target.node) == nullptr;
  };
  if (std::ranges::any_of(location.targets, gone)) return {};

  const size_t depth = std::min<size_t>(location.depth, count);
  const auto last_stored = depth > 0 ? target_.keys[depth - 1] : options_.parent;
  PrefixCopier copier(target_.space, target_.deadline, durability_, [this] { return going(); });
  for (const NodeId receiver : location.receivers) {
    const Peer* to = peer_with(peers, receiver);
    const auto supplies = [&](NodeId supplier) {
      const Peer* from = peer_with(peers, supplier);
      return from != nullptr && copier.copy(*from->pool, *to->pool, {*last_stored});
    };
    if (to != nullptr && last_stored && std::ranges::none_of(location.suppliers, supplies))
      return {};
  }

  if (options_.label.salt.empty()) options_.label.salt = location.salt;
  InflightPuts::Pools pools;
  for (const auto [node, first, end] : location.targets) {
    if (first >= count) continue;
    const auto& pool = peer_with(peers, node)->pool;
    batch_for(pool).add({first, std::min<size_t>(end, count)});
    if (end >= count) pools.push_back(pool);
  }
  all_stored_ = location.depth >= count;
  return pools;
}

// Returns the nodes that the chain's next put should follow it to.
InflightPuts::Pools PutCall::place(const Peers& peers) {
  if (options_.chain) return place_chain(peers);
  place_unrelated(peers);
  return {};
}

InflightPuts::Pools PutCall::place_chain(const Peers& peers) {
  std::vector<Key> asked = keys(0, std::min(sizes_.size(), wire::kMaxLookupKeys - 1));
  if (options_.parent) asked.insert(asked.begin(), *options_.parent);
  auto offers = collect_offers(peers, target_.space, asked, target_.deadline);
  // A node that has failed this put may be connected again by now, and would be chosen again.
  for (size_t node = 0; node < offers.size(); ++node) {
    auto& info = offers[node].info;
    if (info && std::ranges::count(failed_, peers[node].pool) > 0) info->open = false;
  }
  placement::Choice choice = placement::for_chain(offers, asked, options_.replicas);

  PrefixCopier copier(target_.space, target_.deadline, durability_, [this] { return going(); });
  InflightPuts::Pools pools;
  for (size_t& node : choice.nodes) {
    const auto supplies = [&](size_t holder) {
      return copier.copy(*peers[holder].pool, *peers[node].pool, {asked[choice.depth - 1]});
    };
    const auto can_stand_in = [&](size_t holder) {
      return offers[holder].info->open && std::ranges::count(choice.nodes, holder) == 0;
    };
    if (std::ranges::count(choice.holders, node) == 0 &&
        std::ranges::none_of(choice.holders, supplies)) {
      const auto holder = std::ranges::find_if(choice.holders, can_stand_in);
      if (holder != choice.holders.end()) node = *holder;
    }
    batch_for(peers[node].pool).add({0, sizes_.size()});
    pools.push_back(peers[node].pool);
  }
  all_stored_ = choice.depth == asked.size();
  return pools;
}

// Each key goes to the nodes that have it, and then to the best others.
void PutCall::place_unrelated(const Peers& peers) {
  for (size_t first = 0; first < sizes_.size() && going(); first += wire::kMaxLookupKeys) {
    const size_t count = std::min(wire::kMaxLookupKeys, sizes_.size() - first);
    const auto offers = collect_offers(peers, target_.space, keys(first, count), target_.deadline);
    std::vector<size_t> ranked = placement::rank(offers, target_.keys[first]);
    std::erase_if(ranked,
                  [&](size_t node) { return std::ranges::count(failed_, peers[node].pool); });
    for (size_t i = 0; i < count; ++i) {
      size_t wanted = statuses_[first + i] == Status::kOk ? 0 : options_.replicas;
      for (const bool holding : {true, false}) {
        for (const size_t node : ranked) {
          if (wanted == 0 || offers[node].has(i) != holding) continue;
          batch_for(peers[node].pool).add({first + i, first + i + 1});
          --wanted;
        }
      }
    }
  }
}

wire::Put PutCall::request(Connection& connection, size_t first, size_t count) const {
  wire::Put put{target_.space,
                connection.timeout_ms(),
                options_.label,
                options_.chain,
                {},
                keys(first, count),
                {&sizes_[first], &sizes_[first] + count}};
  put.replicated = options_.replicas > 1 && connection.welcome().extended;
  const auto parent = first > 0 ? target_.keys[first - 1] : options_.parent;
  if (options_.chain && parent) put.parent = {*parent};
  return put;
}

// Windows are reserved in order, or a chain's later part could evict its earlier one. A packed
// window is encoded first, since the node must be told its sizes.
std::optional<PutCall::Window> PutCall::reserve_window(NodeBatch& batch, Connection& connection,
                                                       GpuWorker* gpu) {
  const MutexLock lock(batch.mutex);
  if (batch.ranges.empty() || !going(batch)) return std::nullopt;
  Window window{batch.ranges.front().first};
  const size_t count = std::min(blocks_per_window(connection.welcome().connections),
                                batch.ranges.front().end - window.first);
  wire::Put put = request(connection, window.first, count);
  if (layout_.packing) {
    window.packed =
        gpu != nullptr
            ? pack_blocks(connection, gpu->gather(layout_, window.first, put.sizes), 0, put.sizes)
            : pack_blocks(connection, layout_, window.first, put.sizes);
    std::ranges::transform(window.packed, put.sizes.begin(), &Bytes::size);
  }
  try {
    window.state = connection.reserve(put);
  } catch (const Broken& error) {
    // The batch stops before the lock passes on, or each thread would wait out its own timeout.
    if (!is_eviction(error)) batch.stopped = Status::kUnavailable;
    throw;
  }
  batch.advance(window.state.statuses.size());
  if (std::ranges::count(window.state.statuses, Status::kBusy) > 0) batch.stopped = Status::kBusy;
  return window;
}

wire::PutState PutCall::fill(const Window& window, Connection& connection, GpuWorker* gpu) const {
  if (layout_.packing) return connection.fill(window.state, window.packed, connection.scratch(0));
  if (!layout_.slices.empty())
    return fill_converted(connection, window.state, layout_, window.first);
  const auto sizes = std::span(sizes_).subspan(window.first);
  return gpu != nullptr ? gpu->fill(connection, window.state, sizes, layout_, window.first)
                        : connection.fill(window.state, sizes, layout_, window.first);
}

void PutCall::transfer(NodeBatch& batch, Connection& connection, GpuWorker* gpu) {
  if (gpu != nullptr && connection.link()) gpu->path(connection);
  while (const auto window = reserve_window(batch, connection, gpu)) {
    try {
      const wire::PutState state = fill(*window, connection, gpu);
      if (std::ranges::count(state.statuses, Status::kOk) > 0) {
        durability_.note_put(*batch.pool, connection.welcome().boot_id, state.receipt);
      }
      settle(window->first, state.statuses);
    } catch (const Refusal& refusal) {
      if (is_path_failure(refusal)) {
        batch.put_back({window->first, window->first + window->state.statuses.size()});
      }
      throw;
    }
  }
}

void PutCall::settle(size_t first, std::span<const Status> statuses) {
  const MutexLock lock(settling_);
  for (size_t i = 0; i < statuses.size(); ++i) {
    if (statuses_[first + i] != Status::kOk) statuses_[first + i] = statuses[i];
  }
}

}  // namespace ctxmem
