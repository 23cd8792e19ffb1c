#pragma once

#include "routing/marks.h"

namespace ctxmem {

// Where some consecutive keys of a chain lie, and where they are to be put. Positions count from
// the first of the keys. It may be stale, so a call that it fails asks every node.
struct ChainLocation {
  struct Extent {
    NodeId node;
    uint32_t first;
    uint32_t end;
  };

  std::vector<Extent> holders;  // that have the blocks, or are about to get them
  std::vector<Extent> targets;  // These may go on past the keys, to the end of a stripe.
  // Before they take a put, the `receivers` need the first `depth` keys and their ancestors, from
  // one of the `suppliers`.
  std::vector<NodeId> receivers;
  std::vector<NodeId> suppliers;
  uint32_t depth = 0;
  // The chain's salt. A node gives a block that of its parent, but a stripe's first block has its
  // parent on another node, and a purge by salt must find it all the same.
  std::string salt;

  // The same for the keys from `first` on.
  ChainLocation from(size_t first) const;
  // Whether each of the first `count` keys has a target.
  bool places(size_t count) const;
  // The targets, each once, the last stripe's first.
  std::vector<NodeId> nodes() const;

  static constexpr bool kComposite = true;
  static void fields(auto& m, auto& io) {
    io(m.holders, m.targets, m.receivers, m.suppliers, m.depth, m.salt);
  }
};

}  // namespace ctxmem
