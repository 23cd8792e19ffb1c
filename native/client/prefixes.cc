#include "client/prefixes.h"

#include "client/remote_cluster.h"

namespace ctxmem {

void PrefixPlaces::add(const std::string& node, std::span<const LookupOutcome> outcomes) {
  const OutcomeCounts counts = OutcomeCounts::of(outcomes, false);
  for (size_t tier = 0; tier < ByTier().size(); ++tier) {
    if (counts.blocks[tier] > 0) nodes[node][tier] += counts.blocks[tier];
  }
}

PrefixPlaces find_prefix(ClusterClient& cluster, const std::string& space, Keys keys, bool prefetch,
                         Steady::time_point deadline) {
  const auto peers = cluster.peers(deadline);
  RemoteCluster members(*peers, space, deadline);
  PrefixPlaces places;
  for (size_t first = 0; first < keys.size() && places.blocks == first;
       first += wire::kMaxLookupKeys) {
    Search::Request request =
        members.request(keys.subspan(first, std::min(wire::kMaxLookupKeys, keys.size() - first)));
    request.intent = prefetch ? Intent::kPrefetch : Intent::kPeek;
    request.plans = false;
    request.from_start = first == 0;
    const Search search(members, request);
    places.blocks += search.prefix();
    for (size_t node = 0; node < peers->size(); ++node) {
      if (const auto& found = search.found()[node]) {
        places.add((*peers)[node].name.text(), std::span(found->outcomes).first(search.prefix()));
      }
    }
  }
  return places;
}

std::set<std::string> list_spaces(ClusterClient& cluster, const wire::ListSpaces& request,
                                  Steady::time_point deadline) {
  std::set<std::string> spaces;
  for (const auto& reply : ask_all<wire::Spaces>(*cluster.peers(deadline), request, deadline,
                                                 [](const wire::Spaces&) { return true; })) {
    if (!reply) continue;
    for (const wire::Namespace& space : reply->spaces) spaces.insert(space.encode());
  }
  return spaces;
}

}  // namespace ctxmem
