#include "routing/location.h"

namespace ctxmem {

ChainLocation ChainLocation::from(size_t first) const {
  ChainLocation rest = *this;
  const auto skipped = static_cast<uint32_t>(first);
  for (auto* extents : {&rest.holders, &rest.targets}) {
    std::erase_if(*extents, [&](const Extent& extent) { return extent.end <= skipped; });
    for (Extent& extent : *extents) {
      extent.first -= std::min(extent.first, skipped);
      extent.end -= skipped;
    }
  }
  if (skipped > depth) rest.receivers.clear();
  rest.depth -= std::min(depth, skipped);
  return rest;
}

// The targets are in the order of their first keys.
bool ChainLocation::places(size_t count) const {
  size_t placed = 0;
  for (const Extent& target : targets) {
    if (target.first <= placed) placed = std::max<size_t>(placed, target.end);
  }
  return placed >= count;
}

std::vector<NodeId> ChainLocation::nodes() const {
  std::vector<NodeId> all;
  for (auto target = targets.rbegin(); target != targets.rend(); ++target) {
    if (std::ranges::count(all, target->node) == 0) all.push_back(target->node);
  }
  return all;
}

}  // namespace ctxmem
