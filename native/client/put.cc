#include "client/put.h"

namespace ctxmem {

void Convoys::begin(const Name& name, std::shared_future<Links> links) {
  const std::lock_guard lock(mutex_);
  under_way_[name] = std::move(links);
}

void Convoys::end(const Name& name) {
  const std::lock_guard lock(mutex_);
  under_way_.erase(name);
}

std::optional<std::shared_future<Convoys::Links>> Convoys::find(const Name& name) {
  const std::lock_guard lock(mutex_);
  const auto found = under_way_.find(name);
  return found == under_way_.end() ? std::nullopt : std::optional(found->second);
}

PutCall::PutCall(Target target, Layout layout, Options options, Durability& durability,
                 std::shared_ptr<Convoys> convoys)
    : Transfer(std::move(target), std::move(layout)),
      options_(std::move(options)),
      durability_(durability),
      convoys_(std::move(convoys)) {
  sizes_ = std::move(options_.sizes);
  sizes_.resize(target_.keys.size(), target_.block_bytes);
  if (!options_.chain || target_.keys.empty()) return;
  if (options_.parent) ahead_ = convoys_->find({target_.space, *options_.parent});
  convoys_->begin({target_.space, target_.keys.back()}, going_to_.emplace().get_future());
}

void PutCall::finishing() {
  failed_.clear();  // a link must not outlive its client, as a finished call may
  if (going_to_) going_to_->set_value({});
  if (options_.chain) convoys_->end({target_.space, target_.keys.back()});
}

void PutCall::plan(Fleet& fleet) {
  const auto peers = fleet.peers(target_.deadline);
  Convoys::Links links;
  if (peers->size() == 1) {
    leg_to(peers->front().link).ranges.push_back({0, sizes_.size()});
  } else if (links = follow_convoy(fleet.timeout()); links.empty()) {
    links = place(*peers);
  }
  if (going_to_) std::exchange(going_to_, {})->set_value(links);
}

// A node that has died, or has been closed for draining, leaves its part to another.
void PutCall::plan_again(Fleet& fleet, const std::deque<Leg>& ended) {
  const auto failed = [](const Leg& leg) { return leg.stopped != Status::kOk; };
  const bool left = std::ranges::any_of(
      statuses_, [](Status status) { return status == kPending || status == Status::kBusy; });
  if (!left || !failed_.empty() || std::ranges::none_of(ended, failed)) return;
  for (const Leg& leg : ended) failed_.push_back(leg.link);
  if (const auto peers = fleet.peers(target_.deadline); peers->size() > 1) place(*peers);
}

Convoys::Links PutCall::follow_convoy(Millis timeout) {
  const auto limit = std::min(target_.deadline, Steady::now() + timeout);
  if (!ahead_ || ahead_->wait_until(limit) != std::future_status::ready) return {};
  Convoys::Links links;
  for (const auto& ahead : ahead_->get()) {
    if (const auto link = ahead.lock()) {
      leg_to(link).ranges.push_back({0, sizes_.size()});
      links.push_back(link);
    }
  }
  return links;
}

// Returns the nodes that the chain's next put should follow it to.
Convoys::Links PutCall::place(const Peers& peers) {
  if (options_.chain) return place_chain(peers);
  place_unrelated(peers);
  return {};
}

Convoys::Links PutCall::place_chain(const Peers& peers) {
  std::vector<Key> asked = keys(0, std::min(sizes_.size(), wire::kMaxLookupKeys - 1));
  if (options_.parent) asked.insert(asked.begin(), *options_.parent);
  const auto offers = collect_offers(peers, target_.space, asked, target_.deadline);
  placement::Choice choice = placement::for_chain(offers, asked, options_.replicas);

  Courier courier(target_.space, target_.deadline, durability_, [this] { return going(); });
  Convoys::Links links;
  for (size_t& node : choice.nodes) {
    const auto supplies = [&](size_t holder) {
      return courier.copy(*peers[holder].link, *peers[node].link, {asked[choice.depth - 1]});
    };
    const auto can_stand_in = [&](size_t holder) {
      return offers[holder].info->open && std::ranges::count(choice.nodes, holder) == 0;
    };
    if (std::ranges::count(choice.holders, node) == 0 &&
        std::ranges::none_of(choice.holders, supplies)) {
      const auto holder = std::ranges::find_if(choice.holders, can_stand_in);
      if (holder != choice.holders.end()) node = *holder;
    }
    if (std::ranges::count(failed_, peers[node].link) > 0) continue;
    leg_to(peers[node].link).ranges.push_back({0, sizes_.size()});
    links.push_back(peers[node].link);
  }
  // If this put holds only a stored prefix, the next is the one that branches.
  return choice.depth < asked.size() ? links : Convoys::Links{};
}

// Each key goes to the nodes that have it, and then to the best others.
void PutCall::place_unrelated(const Peers& peers) {
  for (size_t first = 0; first < sizes_.size() && going(); first += wire::kMaxLookupKeys) {
    const size_t count = std::min(wire::kMaxLookupKeys, sizes_.size() - first);
    const auto offers = collect_offers(peers, target_.space, keys(first, count), target_.deadline);
    std::vector<size_t> ranked = placement::rank(offers, target_.keys[first]);
    std::erase_if(ranked,
                  [&](size_t node) { return std::ranges::count(failed_, peers[node].link); });
    for (size_t i = 0; i < count; ++i) {
      size_t wanted = statuses_[first + i] == Status::kOk ? 0 : options_.replicas;
      for (const bool holding : {true, false}) {
        for (const size_t node : ranked) {
          if (wanted == 0 || offers[node].has(i) != holding) continue;
          leg_to(peers[node].link).add(first + i);
          --wanted;
        }
      }
    }
  }
}

wire::Put PutCall::request(Lane& lane, size_t first, size_t count) const {
  wire::Put put{target_.space,
                lane.timeout_ms(),
                options_.label,
                options_.chain,
                {},
                keys(first, count),
                {&sizes_[first], &sizes_[first] + count}};
  const auto parent = first > 0 ? target_.keys[first - 1] : options_.parent;
  if (options_.chain && parent) put.parent = {*parent};
  return put;
}

void PutCall::drain(Leg& leg, Lane& lane) {
  const size_t window = blocks_per_window(lane.welcome().lanes);
  for (;;) {
    // Held while a window is reserved: out of order, a chain's later part could evict its earlier.
    std::unique_lock turn(leg.mutex);
    if (leg.ranges.empty() || !going(leg)) return;
    const auto [first, end] = leg.ranges.front();
    wire::PutState state;
    try {
      state = lane.reserve(request(lane, first, std::min(window, end - first)));
    } catch (const Broken&) {
      // Before the turn passes, or each lane would pay its own timeout, one after the other.
      leg.stopped = Status::kUnavailable;
      throw;
    }
    leg.advance(state.statuses.size());
    if (std::ranges::count(state.statuses, Status::kBusy) > 0) leg.stopped = Status::kBusy;
    turn.unlock();

    state = lane.fill(state, std::span(sizes_).subspan(first), layout_, first);
    if (std::ranges::count(state.statuses, Status::kOk) > 0) {
      durability_.note_put(*leg.link, lane.welcome().boot_id, state.receipt);
    }
    settle(first, state.statuses);
  }
}

void PutCall::settle(size_t first, std::span<const Status> statuses) {
  const std::lock_guard lock(settling_);
  for (size_t i = 0; i < statuses.size(); ++i) {
    if (statuses_[first + i] != Status::kOk) statuses_[first + i] = statuses[i];
  }
}

}  // namespace ctxmem
