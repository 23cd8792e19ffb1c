#pragma once

#include "routing/cluster.h"
#include "routing/location.h"
#include "routing/placement.h"

namespace ctxmem {

// Finds one chain in a cluster while asking few nodes, and plans where its missing blocks will go.
//
// It asks the directory, and then the nodes that the entry names. That is all, if the rest of the
// chain could be nowhere else: placement would have put it on the same nodes. Otherwise it sends
// every node a probe of a few keys, and asks those that have more. Not thread-safe.
class Search {
 public:
  // So few nodes are all asked at once, which takes one round trip less.
  static constexpr size_t kSmallCluster = 3;

  struct Request {
    Keys keys;  // at least one
    uint32_t block_bytes = 1;
    uint32_t block_tokens = 1;
    size_t replicas = 1;
    Intent intent = Intent::kUse;
    // Whether a put may follow. If not, the search leaves the directory as it is.
    bool plans = true;
    // False if the first key is only some put's parent, and so tells nothing about the directory.
    bool from_start = true;
  };

  Search(Cluster& cluster, const Request& request);

  // Where the chain lies, and where its missing blocks should go.
  ChainLocation plan();
  // Tells the directory of the plan, and has its new nodes see the lookup as its old ones have.
  void announce(const ChainLocation& location);

  // Each member's answer, if it was asked and has answered.
  const std::vector<std::optional<Found>>& found() const { return found_; }
  // The answers, joined.
  const std::vector<LookupOutcome>& outcomes() const { return outcomes_; }
  size_t prefix() const { return prefix_; }
  // Whether a put is writing the key after the prefix.
  bool awaited() const;
  // Whether the search could not tell by the entry that the chain ends where it does.
  bool asked_all() const { return probed_ || cluster_.members.size() <= kSmallCluster; }
  bool all_answered() const { return all_answered_; }

 private:
  void ask_directory();
  void find(const std::vector<size_t>& nodes);
  void probe();
  bool find_best_probed();

  bool has(size_t node, size_t position) const;
  bool has_its_samples(size_t node) const;
  bool may_have(size_t node, size_t position) const;
  bool awaits(size_t node) const;
  size_t copies_of(size_t position) const;
  size_t run_start(size_t node, size_t end) const;
  size_t stripe_blocks(uint64_t room) const;
  size_t stripe_end(size_t node) const;
  bool ends_here() const;
  bool rest_fits() const;

  std::vector<placement::Offer> offers() const;
  void plan_head(size_t end, ChainLocation& location) const;
  void plan_tail(std::vector<placement::Offer> offers, size_t first, ChainLocation& location) const;
  size_t first_own_position(const ChainLocation& location) const;

  Cluster& cluster_;
  const Request request_;
  const size_t length_ = request_.keys.size();

  // What the directory has said: the position that had an entry, and under which anchor.
  std::optional<size_t> listed_at_;
  size_t listed_anchor_ = 0;
  std::vector<NodeTag> listed_nodes_;

  std::vector<bool> asked_;
  std::vector<std::optional<Found>> found_;
  std::vector<LookupOutcome> outcomes_;
  size_t prefix_ = 0;
  bool all_answered_ = true;

  bool probed_ = false;
  std::vector<size_t> probe_positions_;  // ascending
  std::vector<std::optional<PlacementInfo>> probes_;
};

// Tells the directory that those nodes hold the chain, for its keys from `first` on.
void advertise(Cluster& cluster, std::span<const Mark> chain, size_t first,
               const std::vector<NodeId>& nodes);

}  // namespace ctxmem
