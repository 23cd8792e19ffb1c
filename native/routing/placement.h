// Which nodes a put goes to: pure functions of what the nodes have answered.
#pragma once

#include <optional>
#include <vector>

#include "types/block.h"

namespace ctxmem::placement {

// One node's answer about the keys of a put. The put's parent, if it has one, is the first key.
struct Offer {
  uint64_t name = 0;  // a hash that all clients agree on
  bool behind = false;
  std::optional<PlacementInfo> info;  // none if the node has not answered

  bool has(size_t key) const { return info && info->statuses[key] != Status::kMissing; }
};

struct Choice {
  std::vector<size_t> nodes;
  // The holders are the nodes that have key `depth - 1`, the deepest key that any node has. A
  // chosen node that is not a holder needs a copy of that block and its ancestors.
  std::vector<size_t> holders;
  size_t depth = 0;
};

// A chain stays with its holders unless it branches off a prefix that other chains share.
Choice for_chain(std::span<const Offer> offers, Keys keys, size_t replicas);

// The nodes that take new blocks, best first.
std::vector<size_t> rank(std::span<const Offer> offers, const Key& key);

}  // namespace ctxmem::placement
