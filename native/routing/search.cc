// How a Search finds the chain. search_plan.cc has how it places the rest.
#include "routing/search.h"

#include <numeric>

namespace ctxmem {
namespace {

constexpr size_t kMaxProbes = 3;
constexpr size_t kEvenSamples = 16;

std::optional<size_t> directory_for(const Cluster& cluster, Mark anchor) {
  const auto best =
      std::ranges::max_element(cluster.members, {}, [&](const Cluster::Member& member) {
        return member.id == 0 ? 0 : marks::score(member.id, anchor);
      });
  return best->id == 0 ? std::nullopt : std::optional<size_t>(best - cluster.members.begin());
}

std::vector<size_t> all_of(const Cluster& cluster) {
  std::vector<size_t> nodes(cluster.members.size());
  std::iota(nodes.begin(), nodes.end(), 0);
  return nodes;
}

}  // namespace

Search::Search(Cluster& cluster, const Request& request)
    : cluster_(cluster),
      request_(request),
      asked_(cluster.members.size()),
      found_(cluster.members.size()),
      outcomes_(length_, LookupOutcome::kNeverStored),
      probes_(cluster.members.size()) {
  if (cluster.members.size() <= kSmallCluster) {
    find(all_of(cluster));
    return;
  }
  if (request.from_start) ask_directory();
  const auto settled = [&] { return ends_here() && (probed_ || !request_.plans || rest_fits()); };
  for (size_t probes = 0; probes < kMaxProbes && !settled(); ++probes) {
    const size_t before = prefix_;
    probe();
    while (!find_best_probed()) {
    }
    if (prefix_ == before) break;
  }
}

// A chain that has just grown past an anchor still has its entries under the one before.
void Search::ask_directory() {
  const size_t newest = marks::anchor_of(length_);
  for (size_t anchor = newest;; anchor = marks::anchor_of(anchor)) {
    const auto directory = directory_for(cluster_, mark_of(request_.keys[anchor]));
    if (!directory) return;
    const std::vector<size_t> positions = marks::samples(length_, anchor);
    std::vector<Mark> asked;
    asked.reserve(positions.size());
    for (const size_t position : positions) asked.push_back(mark_of(request_.keys[position]));
    std::vector<uint16_t> tips;
    if (request_.plans && anchor == newest) {
      for (const size_t tip : marks::tips(length_, anchor)) {
        tips.push_back(std::ranges::find(positions, tip) - positions.begin());
      }
    }
    Holders entry = cluster_.resolve(*directory, std::move(asked), std::move(tips));
    if (!entry.nodes.empty()) {
      listed_at_ = positions[entry.mark];
      listed_anchor_ = anchor;
      listed_nodes_ = std::move(entry.nodes);
      break;
    }
    if (anchor == 0) return;
  }
  std::vector<size_t> nodes = all_of(cluster_);
  std::erase_if(nodes, [&](size_t node) {
    const NodeId id = cluster_.members[node].id;
    return id == 0 || std::ranges::count(listed_nodes_, tag_of(id)) == 0;
  });
  find(nodes);
}

void Search::find(const std::vector<size_t>& nodes) {
  if (nodes.empty()) return;
  auto replies = cluster_.find(nodes, request_.keys, request_.intent);
  for (size_t i = 0; i < nodes.size(); ++i) {
    asked_[nodes[i]] = true;
    all_answered_ = all_answered_ && replies[i];
    if (!replies[i]) continue;
    std::ranges::transform(outcomes_, replies[i]->outcomes, outcomes_.begin(),
                           [](LookupOutcome a, LookupOutcome b) { return std::min(a, b); });
    found_[nodes[i]] = std::move(replies[i]);
  }
  prefix_ = leading_hits(outcomes_);
}

// The probe has the keys on both sides of the prefix's end, and samples of the rest.
void Search::probe() {
  std::vector<size_t>& positions = probe_positions_ = {length_ - 1};
  if (prefix_ > 0) positions.push_back(prefix_ - 1);
  for (size_t step = 1; prefix_ + step <= length_; step *= 2)
    positions.push_back(prefix_ + step - 1);
  for (size_t i = 1; i < kEvenSamples && prefix_ < length_; ++i) {
    positions.push_back(prefix_ + (length_ - prefix_) * i / kEvenSamples);
  }
  std::ranges::sort(positions);
  positions.erase(std::ranges::unique(positions).begin(), positions.end());
  std::vector<Key> keys;
  keys.reserve(positions.size());
  for (const size_t position : positions) keys.push_back(request_.keys[position]);

  std::vector<size_t> nodes = all_of(cluster_);
  std::erase_if(nodes, [&](size_t node) { return asked_[node]; });
  auto replies = cluster_.probe(nodes, keys);
  for (size_t i = 0; i < nodes.size(); ++i) {
    all_answered_ = all_answered_ && replies[i];
    probes_[nodes[i]] = std::move(replies[i]);
  }
  probed_ = true;
}

// Asks as few nodes as give each sample its replicas, since all may have a copy of a shared prefix.
// Returns false if one of them has failed or lost a sample since the probe, so that the caller
// turns to the other copies.
bool Search::find_best_probed() {
  std::vector<size_t> chosen;
  for (size_t sample = probe_positions_.size(); sample-- > 0;) {
    const auto offers_it = [&](size_t node) {
      return !asked_[node] && probes_[node] && probes_[node]->statuses[sample] != Status::kMissing;
    };
    auto copies = static_cast<size_t>(std::ranges::count_if(chosen, offers_it));
    for (size_t node = 0; node < asked_.size(); ++node) {
      copies += has(node, probe_positions_[sample]) && !cluster_.members[node].behind ? 1 : 0;
    }
    for (const bool behind : {false, true}) {
      for (size_t node = 0; node < asked_.size() && copies < request_.replicas; ++node) {
        if (!offers_it(node) || cluster_.members[node].behind != behind) continue;
        if (std::ranges::count(chosen, node) > 0) continue;
        chosen.push_back(node);
        ++copies;
      }
    }
  }
  find(chosen);
  return std::ranges::all_of(chosen, [&](size_t node) { return has_its_samples(node); });
}

bool Search::has_its_samples(size_t node) const {
  if (!found_[node]) return false;
  for (size_t sample = 0; sample < probe_positions_.size(); ++sample) {
    const bool offered = probes_[node]->statuses[sample] == Status::kOk;
    if (offered && !has(node, probe_positions_[sample])) return false;
  }
  return true;
}

bool Search::has(size_t node, size_t position) const {
  return found_[node] && is_hit(found_[node]->outcomes[position]);
}

// A node that has only been probed is judged by the last sample up to that position.
bool Search::may_have(size_t node, size_t position) const {
  if (asked_[node] || !probes_[node]) return has(node, position);
  const auto after = std::ranges::upper_bound(probe_positions_, position);
  return after != probe_positions_.begin() &&
         probes_[node]->statuses[after - 1 - probe_positions_.begin()] == Status::kOk;
}

bool Search::awaits(size_t node) const { return found_[node] && found_[node]->awaited == prefix_; }

bool Search::awaited() const {
  for (size_t node = 0; node < found_.size(); ++node) {
    if (awaits(node)) return true;
  }
  return false;
}

size_t Search::copies_of(size_t position) const {
  size_t copies = 0;
  for (size_t node = 0; node < found_.size(); ++node) {
    copies += may_have(node, position) && !cluster_.members[node].behind ? 1 : 0;
  }
  return copies;
}

// Whether no other node can have more of the chain, unless a fault has made a put turn to it.
bool Search::ends_here() const {
  if (prefix_ == length_) return true;
  // Every chain that starts alike has the first key's entry.
  if (prefix_ == 0 || (!probed_ && listed_at_ == 0)) return false;
  if (copies_of(prefix_ - 1) > request_.replicas) return false;
  if (std::any_of(outcomes_.begin() + static_cast<ptrdiff_t>(prefix_), outcomes_.end(), is_hit)) {
    return false;
  }
  for (size_t node = 0; node < found_.size(); ++node) {
    if (!has(node, prefix_ - 1)) continue;
    if (found_[node]->branches > 1 || !found_[node]->open || stripe_end(node) <= prefix_) {
      return false;
    }
  }
  return true;
}

// Whether the nodes that have been asked can take all that is missing.
bool Search::rest_fits() const {
  size_t takers = 0;
  for (size_t node = 0; node < found_.size(); ++node) {
    const bool takes =
        has(node, prefix_ - 1) && found_[node]->open && !cluster_.members[node].behind;
    if (takes && prefix_ < length_ && stripe_end(node) < length_) return false;
    takers += takes ? 1 : 0;
  }
  return takers >= request_.replicas;
}

void advertise(Cluster& cluster, std::span<const Mark> chain, size_t first,
               const std::vector<NodeId>& nodes) {
  if (cluster.members.size() <= Search::kSmallCluster || nodes.empty()) return;
  const size_t anchor = marks::anchor_of(chain.size());
  std::vector<Mark> tips;
  for (const size_t tip : marks::tips(chain.size(), anchor)) {
    if (tip >= first || tip == 0) tips.push_back(chain[tip]);
  }
  std::vector<NodeTag> tags(std::min(nodes.size(), kMaxListedNodes));
  std::transform(nodes.begin(), nodes.begin() + std::ssize(tags), tags.begin(), tag_of);
  const auto directory = directory_for(cluster, chain[anchor]);
  if (directory && !tips.empty()) cluster.advertise(*directory, std::move(tips), std::move(tags));
}

// Keys that other chains share get no entry. A chain that had lost its own would be led by it to
// some copy of the prefix, and might be taken to end there.
size_t Search::first_own_position(const ChainLocation& location) const {
  if (!location.receivers.empty() || (prefix_ > 0 && copies_of(prefix_ - 1) > request_.replicas)) {
    return prefix_;
  }
  if (!probed_) return std::max<size_t>(1, listed_at_.value_or(0));
  size_t first = prefix_;
  for (size_t sample = probe_positions_.size(); sample-- > 0;) {
    if (copies_of(probe_positions_[sample]) > request_.replicas) return first;
    first = std::min(first, probe_positions_[sample]);
  }
  return first;
}

void Search::announce(const ChainLocation& location) {
  if (cluster_.members.size() <= kSmallCluster) return;
  const std::vector<NodeId> nodes = location.nodes();
  if (request_.from_start) {
    const auto listed = [&](NodeId id) {
      return std::ranges::count(listed_nodes_, tag_of(id)) > 0;
    };
    const size_t anchor = marks::anchor_of(length_);
    const bool up_to_date = listed_anchor_ == anchor && listed_at_ > anchor &&
                            nodes.size() == listed_nodes_.size() &&
                            std::ranges::all_of(nodes, listed);
    if (!up_to_date) {
      const std::vector<Mark> chain = marks_of(request_.keys);
      advertise(cluster_, chain, first_own_position(location), nodes);
      // The first key's entry lets the next chain with this prefix learn its length before it
      // probes.
      if (!listed_at_ && anchor > 0) advertise(cluster_, std::span(chain).first(1), 0, nodes);
    }
  }
  std::vector<size_t> unasked = all_of(cluster_);
  std::erase_if(unasked, [&](size_t node) {
    return asked_[node] || std::ranges::count(nodes, cluster_.members[node].id) == 0;
  });
  if (request_.intent == Intent::kUse) find(unasked);
}

}  // namespace ctxmem
