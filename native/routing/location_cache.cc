#include "routing/location_cache.h"

namespace ctxmem {
namespace {

constexpr size_t kMaxChains = 2048;
constexpr size_t kMaxCachedMarks = size_t{2} << 20;
// The keys of one call are sought at the ends of every chain, but inside only the last ones used.
constexpr size_t kMarksToScan = size_t{128} << 10;
// This covers a long answer. After it, other clients may well have moved the chain.
constexpr Millis kLifetime{300'000};
// The lookups of one request's shards are at most this far apart.
constexpr Millis kSameRequest{5000};
constexpr size_t kMostShards = 128;

std::vector<NodeId> sorted(std::vector<NodeId> nodes) {
  std::ranges::sort(nodes);
  return nodes;
}

}  // namespace

void LocationCache::add(Owner owner, Keys keys, ChainLocation& location, size_t replicas,
                        bool from_start) {
  Chain added{owner, marks_of(keys), {}, replicas, from_start, Steady::now()};
  const MutexLock lock(mutex_);
  bool agreed = false;
  auto chain = chains_.begin();
  for (size_t left = std::min(kMostShards, chains_.size()); left > 0; --left) {
    const auto other = chain++;
    if (other->owner.model != owner.model || other->marks.size() != keys.size() ||
        other->marks.back() != added.marks.back()) {
      continue;
    }
    if (other->owner.space == owner.space) {
      erase(other);
    } else if (!agreed && other->replicas == replicas && added.made < other->made + kSameRequest &&
               other->location.depth == location.depth &&
               sorted(other->location.suppliers) == sorted(location.suppliers)) {
      location = other->location;
      agreed = true;
    }
  }
  added.location = location;
  marks_ += keys.size();
  chains_.push_front(std::move(added));
  trim();
}

void LocationCache::erase(Chains::iterator chain) {
  marks_ -= chain->marks.size();
  chains_.erase(chain);
}

void LocationCache::trim() {
  while (chains_.size() > kMaxChains || marks_ > kMaxCachedMarks) erase(std::prev(chains_.end()));
}

// place(chain, may_scan) gives the position in it of the first key. The owner's own chain comes
// before another shard's.
template <typename Place>
std::optional<LocationCache::Match> LocationCache::best_match(Owner owner, Place place) {
  const auto oldest = Steady::now() - kLifetime;
  std::optional<Match> best;
  size_t scanned = 0;
  for (auto chain = chains_.begin(); chain != chains_.end(); ++chain) {
    const bool own = chain->owner.space == owner.space;
    if (chain->owner.model != owner.model || (best && !own) || chain->made < oldest) continue;
    const std::optional<size_t> first = place(*chain, scanned < kMarksToScan);
    scanned += chain->marks.size();
    if (!first) continue;
    best = {chain, *first};
    if (own) break;
  }
  if (best) chains_.splice(chains_.begin(), chains_, best->chain);
  return best;
}

std::optional<LocationCache::Match> LocationCache::containing(Owner owner, Keys keys) {
  const Mark head = mark_of(keys.front());
  const Mark last = mark_of(keys.back());
  return best_match(owner, [&](const Chain& chain, bool may_scan) -> std::optional<size_t> {
    const std::vector<Mark>& marks = chain.marks;
    const auto ends_at = [&](size_t end) {
      return end >= keys.size() && end <= marks.size() && marks[end - 1] == last &&
             marks[end - keys.size()] == head;
    };
    for (const size_t end : {size_t{chain.location.depth}, marks.size(), keys.size()}) {
      if (ends_at(end)) return end - keys.size();
    }
    const size_t end = may_scan ? std::ranges::find(marks, last) - marks.begin() + 1 : 0;
    return ends_at(end) ? std::optional(end - keys.size()) : std::nullopt;
  });
}

// The keys go on past the chain's end, and may start before it.
std::optional<LocationCache::Match> LocationCache::continued_by(Owner owner,
                                                                const std::optional<Key>& parent,
                                                                Keys keys) {
  const Mark head = mark_of(keys.front());
  return best_match(owner, [&](const Chain& chain, bool may_scan) -> std::optional<size_t> {
    const std::vector<Mark>& marks = chain.marks;
    if (parent && marks.back() == mark_of(*parent)) return marks.size();
    size_t first = std::min<size_t>(chain.location.depth, marks.size() - 1);
    if (marks[first] != head && may_scan) first = std::ranges::find(marks, head) - marks.begin();
    const size_t known = marks.size() - first;
    const bool overlaps = known > 0 && known < keys.size() && marks[first] == head &&
                          mark_of(keys[known - 1]) == marks.back();
    return overlaps ? std::optional(first) : std::nullopt;
  });
}

std::optional<ChainLocation> LocationCache::for_get(Owner owner, Keys keys) {
  const MutexLock lock(mutex_);
  const auto match = containing(owner, keys);
  return match ? std::optional(match->chain->location.from(match->first)) : std::nullopt;
}

std::optional<LocationCache::Placed> LocationCache::for_put(Owner owner,
                                                            const std::optional<Key>& parent,
                                                            Keys keys, size_t replicas,
                                                            const Label& label) {
  const MutexLock lock(mutex_);
  auto match = containing(owner, keys);
  if (!match) match = continued_by(owner, parent, keys);
  if (!match || match->chain->replicas != replicas) return std::nullopt;
  Chain& chain = *match->chain;
  if (!label.salt.empty()) chain.location.salt = label.salt;
  if (!label.session.empty()) chain.session = hash_text(label.session);
  Placed placed{chain.location.from(match->first)};
  if (!placed.location.places(keys.size())) return std::nullopt;

  const size_t before = chain.marks.size();
  for (const Key& key : keys.subspan(std::min(keys.size(), before - match->first))) {
    chain.marks.push_back(mark_of(key));
  }
  if (chain.from_start && marks::anchor_of(chain.marks.size()) != marks::anchor_of(before)) {
    placed.to_advertise = chain.marks;
    placed.first_new = before;
    placed.nodes = chain.location.nodes();
  }
  marks_ += chain.marks.size() - before;
  trim();
  return placed;
}

std::vector<NodeId> LocationCache::nodes_of(const std::string& session) {
  const uint64_t wanted = hash_text(session);
  const auto oldest = Steady::now() - kLifetime;
  std::vector<NodeId> nodes;
  const MutexLock lock(mutex_);
  for (const Chain& chain : chains_) {
    if (chain.made < oldest || chain.session != wanted) continue;
    std::ranges::copy(chain.location.nodes(), std::back_inserter(nodes));
  }
  return nodes;
}

void LocationCache::forget(Owner owner, Keys keys) {
  const MutexLock lock(mutex_);
  if (const auto match = containing(owner, keys)) erase(match->chain);
}

}  // namespace ctxmem
