// What a router asks: which namespaces a model has, and where a chain's prefix lies.
#pragma once

#include <set>

#include "client/cluster_client.h"

namespace ctxmem {

struct PrefixPlaces {
  using ByTier = std::array<uint64_t, static_cast<size_t>(LookupOutcome::kObject) + 1>;

  size_t blocks = 0;
  std::map<std::string, ByTier> nodes;  // each one's blocks of the prefix, by their LookupOutcome

  // Counts a node's hits among `outcomes`.
  void add(const std::string& node, std::span<const LookupOutcome> outcomes);
};

// It is no use of the blocks, and no node logs it. Nodes of the first release are left out.
PrefixPlaces find_prefix(ClusterClient& cluster, const std::string& space, Keys keys, bool prefetch,
                         Steady::time_point deadline);

// The encoded namespaces, from all nodes. Only a node's own client may name a tenant.
std::set<std::string> list_spaces(ClusterClient& cluster, const wire::ListSpaces& request,
                                  Steady::time_point deadline);

}  // namespace ctxmem
