#include "routing/placement.h"

#include <algorithm>
#include <cmath>

#include "base/hash.h"

namespace ctxmem::placement {
namespace {

// A cache fills up and stays full, so all nodes that are fuller than this count as equally full.
constexpr double kFull = 0.75;
// Among nodes this close to the emptiest a hash decides, so that the shards of one conversation,
// and two writers of one block, mostly choose alike.
constexpr double kTolerance = 1.05;
// A prefix is copied for balance only if it takes at most this much of a node.
constexpr double kLargestCopy = 0.25;

struct Candidate {
  size_t node;
  double fill;
  double score;
};

// Weighted rendezvous hashing: a node wins in proportion to its room.
Candidate candidate(const Offer& offer, size_t node, const Key& key, uint64_t to_copy) {
  const auto halves = std::bit_cast<std::array<uint64_t, 2>>(key);
  uint64_t hash = offer.name;
  for (const uint64_t half : halves) hash = fold_multiply(hash ^ half, kGoldenRatio);
  hash = fold_multiply(hash, kGoldenRatio);
  const double uniform = (static_cast<double>(hash >> 12) + 0.5) / std::ldexp(1.0, 52);
  const auto room = static_cast<double>(std::max<uint64_t>(1, offer.info->room));
  const double fill = static_cast<double>(offer.info->used + to_copy) / room;
  return {node, std::min(kFull, fill), -room / std::log(uniform)};
}

void take_best(std::vector<Candidate> left, size_t until, std::vector<size_t>& taken) {
  while (!left.empty() && taken.size() < until) {
    const double most = kTolerance * std::ranges::min(left, {}, &Candidate::fill).fill;
    const auto best = std::ranges::max_element(
        left, {}, [&](const Candidate& one) { return std::pair(one.fill <= most, one.score); });
    taken.push_back(best->node);
    left.erase(best);
  }
}

// Only pool nodes are ranked if there are any, and otherwise the nodes that they demote to.
std::vector<size_t> takers(std::span<const Offer> offers) {
  std::vector<size_t> nodes;
  for (const bool behind : {false, true}) {
    for (size_t node = 0; node < offers.size(); ++node) {
      const Offer& offer = offers[node];
      if (offer.info && offer.info->open && offer.behind == behind) nodes.push_back(node);
    }
    if (!nodes.empty()) break;
  }
  return nodes;
}

}  // namespace

std::vector<size_t> rank(std::span<const Offer> offers, const Key& key) {
  std::vector<Candidate> all;
  for (const size_t node : takers(offers)) all.push_back(candidate(offers[node], node, key, 0));
  std::vector<size_t> ranked;
  take_best(all, offers.size(), ranked);
  return ranked;
}

Choice for_chain(std::span<const Offer> offers, Keys keys, size_t replicas) {
  Choice choice;
  for (choice.depth = keys.size(); choice.depth > 0; --choice.depth) {
    for (size_t node = 0; node < offers.size(); ++node) {
      if (offers[node].has(choice.depth - 1)) choice.holders.push_back(node);
    }
    if (!choice.holders.empty()) break;
  }
  uint32_t branches = 0;
  uint64_t prefix_bytes = 0;
  for (const size_t node : choice.holders) {
    branches = std::max(branches, offers[node].info->branches);
    prefix_bytes = std::max(prefix_bytes, offers[node].info->prefix_bytes);
  }
  const std::vector<size_t> open = takers(offers);
  const auto holds = [&](size_t node) { return std::ranges::count(choice.holders, node) > 0; };
  // A retried or edited turn leaves one other branch behind, so one branch does not make a prefix
  // shared.
  const bool shared = branches > 1 || (branches > 0 && std::ranges::count_if(open, holds) >
                                                           static_cast<ptrdiff_t>(replicas));
  const bool may_move = shared && choice.depth < keys.size();

  std::vector<Candidate> preferred;
  std::vector<Candidate> others;
  const Key& first_new = keys[std::min(choice.depth, keys.size() - 1)];
  for (const size_t node : open) {
    const bool affordable = static_cast<double>(prefix_bytes) <=
                            kLargestCopy * static_cast<double>(offers[node].info->room);
    (holds(node) || (may_move && affordable) ? preferred : others)
        .push_back(candidate(offers[node], node, first_new, holds(node) ? 0 : prefix_bytes));
  }
  take_best(preferred, replicas, choice.nodes);
  take_best(others, replicas, choice.nodes);
  return choice;
}

}  // namespace ctxmem::placement
