// How a Search places what its chain lacks.
#include "routing/search.h"

namespace ctxmem {
namespace {

// A chain goes on in a new stripe, on another node, once its last one has this many tokens, so
// that a very long prefix loads over several links.
constexpr size_t kStripeTokens = size_t{256} << 10;
// It does so too before it would fill its node. Smaller shares cost hits on agent traces, since
// each node evicts by itself, and a chain's later stripes are useless once an earlier one has
// gone.
constexpr double kStripeShare = 0.75;
// A smaller stripe would load no faster from a node of its own.
constexpr size_t kLeastBytesToLoadApart = kMiB;

void add_extent(std::vector<ChainLocation::Extent>& extents, NodeId node, size_t first,
                size_t end) {
  if (first >= end) return;
  extents.push_back({node, static_cast<uint32_t>(first),
                     static_cast<uint32_t>(std::min<size_t>(end, INT32_MAX))});
}

}  // namespace

size_t Search::stripe_blocks(uint64_t room) const {
  const size_t by_tokens = std::max({kStripeTokens / std::max<uint32_t>(1, request_.block_tokens),
                                     kLeastBytesToLoadApart / request_.block_bytes, size_t{1}});
  const auto most_bytes = static_cast<size_t>(kStripeShare * static_cast<double>(room));
  return std::clamp<size_t>(most_bytes / request_.block_bytes, 1, by_tokens);
}

// The start of the node's run of hits that ends at `end`.
size_t Search::run_start(size_t node, size_t end) const {
  if (!found_[node]) return end;
  const auto outcomes = std::span(found_[node]->outcomes).first(end);
  return std::find_if_not(outcomes.rbegin(), outcomes.rend(), is_hit).base() - outcomes.begin();
}

// Where the stripe with the prefix's last block is full, on a node that has that block.
size_t Search::stripe_end(size_t node) const {
  const size_t start = run_start(node, prefix_);
  const size_t end = start + stripe_blocks(found_[node]->room);
  return start > 0 ? end : end - std::min<size_t>(end, found_[node]->ancestors);
}

// What each node offers a put of two keys: the prefix's last, and the first that is missing.
std::vector<placement::Offer> Search::offers() const {
  std::vector<placement::Offer> offers;
  for (size_t node = 0; node < found_.size(); ++node) {
    std::optional<PlacementInfo> info = asked_[node] ? std::nullopt : probes_[node];
    if (const auto& found = found_[node]) {
      info = {{}, found->branches, found->prefix_bytes, found->used, found->room, found->open};
    }
    if (info) {
      info->statuses.clear();
      const auto add = [&](bool held) {
        info->statuses.push_back(held ? Status::kOk : Status::kMissing);
      };
      if (prefix_ > 0) add(may_have(node, prefix_ - 1));
      if (prefix_ < length_) add(awaits(node));
    }
    const Cluster::Member& member = cluster_.members[node];
    if (member.id == 0) info.reset();
    offers.push_back({member.name, member.behind, std::move(info)});
  }
  return offers;
}

// The keys before `end` stay with the nodes that have the longest runs of them.
void Search::plan_head(size_t end, ChainLocation& location) const {
  while (end > 0) {
    std::vector<std::tuple<bool, size_t, size_t>> runs;
    for (size_t node = 0; node < found_.size(); ++node) {
      if (!has(node, end - 1)) continue;
      runs.emplace_back(cluster_.members[node].behind, run_start(node, end), node);
    }
    std::ranges::sort(runs);
    runs.resize(std::min(runs.size(), request_.replicas));
    for (const auto& [behind, start, node] : runs) {
      add_extent(location.targets, cluster_.members[node].id, start, end);
    }
    end = std::get<1>(runs.front());
  }
}

// Each new stripe goes to the best nodes among those that have the fewest of the chain's.
void Search::plan_tail(std::vector<placement::Offer> offers, size_t first,
                       ChainLocation& location) const {
  while (first < length_) {
    std::vector<size_t> ranked = placement::rank(offers, request_.keys[first]);
    std::ranges::stable_sort(ranked, {}, [&](size_t node) {
      return std::ranges::count(location.targets, cluster_.members[node].id,
                                &ChainLocation::Extent::node);
    });
    ranked.resize(std::min(ranked.size(), request_.replicas));
    size_t blocks = SIZE_MAX;
    for (const size_t node : ranked) {
      blocks = std::min(blocks, stripe_blocks(offers[node].info->room));
    }
    if (ranked.empty()) return;
    for (const size_t node : ranked) {
      add_extent(location.targets, cluster_.members[node].id, first, first + blocks);
      offers[node].info->used += blocks * request_.block_bytes;
    }
    first += blocks;
  }
}

ChainLocation Search::plan() {
  ChainLocation location;
  for (size_t node = 0; node < found_.size(); ++node) {
    if (!found_[node]) continue;
    const std::vector<LookupOutcome>& own = found_[node]->outcomes;
    for (auto run = std::ranges::find_if(own, is_hit); run != own.end();) {
      const auto end = std::find_if_not(run, own.end(), is_hit);
      add_extent(location.holders, cluster_.members[node].id, run - own.begin(), end - own.begin());
      run = std::find_if(end, own.end(), is_hit);
    }
    if (prefix_ > 0 && has(node, prefix_ - 1) && location.salt.empty()) {
      location.salt = found_[node]->salt;
    }
  }

  const std::vector<placement::Offer> all = offers();
  const size_t parent = std::max<size_t>(prefix_, 1) - 1;
  const placement::Choice choice = placement::for_chain(
      all, request_.keys.subspan(parent, std::min(length_, prefix_ + 1) - parent),
      request_.replicas);

  // The last stripe, as the node that has the longest run of it sees it.
  size_t start = prefix_;
  size_t end = SIZE_MAX;
  bool branched = false;
  for (size_t node = 0; prefix_ > 0 && node < found_.size(); ++node) {
    if (!has(node, prefix_ - 1)) continue;
    location.suppliers.push_back(cluster_.members[node].id);
    start = std::min(start, run_start(node, prefix_));
    end = std::min(end, std::max(prefix_, stripe_end(node)));
    branched = branched || found_[node]->branches > 0;
  }
  for (const size_t node : choice.nodes) {
    end = std::min(end, std::max(prefix_, start + stripe_blocks(all[node].info->room)));
  }
  // What follows a stored chain that has branches may be another, which must choose its own nodes.
  if (choice.nodes.empty() || (prefix_ == length_ && branched)) end = prefix_;

  // A full stripe is copied only to replace a replica.
  const bool moves = end > prefix_ || location.suppliers.size() < request_.replicas;
  plan_head(moves && !choice.nodes.empty() ? start : prefix_, location);
  for (const size_t node : moves ? choice.nodes : std::vector<size_t>()) {
    add_extent(location.targets, cluster_.members[node].id, start, end);
    if (prefix_ > 0 && !has(node, prefix_ - 1))
      location.receivers.push_back(cluster_.members[node].id);
  }
  location.depth = static_cast<uint32_t>(prefix_);
  plan_tail(all, end, location);
  std::ranges::stable_sort(location.targets, {}, &ChainLocation::Extent::first);
  for (const ChainLocation::Extent& target : location.targets) {
    add_extent(location.holders, target.node, std::max<size_t>(target.first, prefix_), target.end);
  }
  return location;
}

}  // namespace ctxmem
