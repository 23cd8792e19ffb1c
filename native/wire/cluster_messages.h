// The messages of protocol version 1 for clusters and for reading ahead. The comments here specify
// them, and messages.h says how to read them.
#pragma once

#include "routing/marks.h"
#include "wire/messages.h"

namespace ctxmem::wire {

using Place = Query<Type::kPlace>;
using Validate = Query<Type::kValidate>;
using Roster = Signal<Type::kRoster>;
using Crowded = Signal<Type::kCrowded>;

// The answer to VALIDATE, which lets a client read ahead.
//
// If a HELLO has `reads_ahead`, the node may send the empty frame
// CROWDED just before BLOCKS or LEASED. It means that the blocks had to be loaded from a cold tier,
// and will probably leave DRAM before their next span is asked for. Send VALIDATE only to a node
// that has sent CROWDED, since older nodes do not know it.
//
// Each key has a version, which stays the same only while the block's bytes do. It is 0 for a block
// that is missing, or is in no segment on flash or in the object store. Ask for it before getting
// the rest of a block, and use those bytes only after a later VALIDATE has given the same version.
// VALIDATE puts off a block's expiry, but does not otherwise count as a use.
struct Versions {
  static constexpr Type kType = Type::kVersions;
  std::vector<uint64_t> versions;
  static void fields(auto& m, auto& io) { io(m.versions); }
};

// SEEK is answered by OUTCOMES. With `prefix`, the leading stored keys count as used, as in a
// LOOKUP. Without it, all stored keys do, as in an EXISTS. It does not count in the hit rate.
struct Seek {
  static constexpr Type kType = Type::kSeek;
  std::string space;
  std::vector<Key> keys;
  bool prefix = true;
  static void fields(auto& m, auto& io) { io(m.space, m.keys, m.prefix); }
};

// OUTCOMES has one for every key; types/lookup_outcome.h gives their values.
struct LookupOutcomes {
  static constexpr Type kType = Type::kOutcomes;
  std::vector<LookupOutcome> outcomes;
  static void fields(auto& m, auto& io) { io(m.outcomes); }
};

// REPORT adds to the node's hit rate, and is answered by DONE. A client that has asked several
// nodes tells one of them the joined result, as 12 u64 that count the blocks by their outcome.
struct OutcomeReport {
  static constexpr Type kType = Type::kOutcomeReport;
  OutcomeCounts counts;
  static void fields(auto& m, auto& io) { io(m.counts); }
};

// PLACEMENT answers PLACE; types/block.h has the fields' types. The statuses are as for a PEEK,
// with WANTED for a key that a put is bringing. `branches` counts the children of the last key that
// is not MISSING. If it has any, `prefix_bytes` is the size of that block and its ancestors. The
// tenant holds `used` bytes on this node, of about `room`. A node that is not `open` answers every
// PUT with BUSY.
struct PlacementInfo : ctxmem::PlacementInfo {
  static constexpr Type kType = Type::kPlacementInfo;
  static void fields(auto& m, auto& io) {
    io(m.statuses, m.branches, m.prefix_bytes, m.used, m.room, m.open);
  }
};

// RESOLVE reads the directory; see routing/marks.h. HOLDERS answers with the position of the first
// mark that has a directory entry, and with that entry's nodes, or else with no nodes. The earlier
// marks whose positions are in `tips` get the same entry, unless it is the last mark's. There may
// be at most kMaxMarks marks, and no more tips than marks.
struct Resolve {
  static constexpr Type kType = Type::kResolve;
  std::string space;
  std::vector<Mark> marks;
  std::vector<uint16_t> tips;
  static void fields(auto& m, auto& io) { io(m.space, m.marks, m.tips); }
};

struct Holders : ctxmem::Holders {
  static constexpr Type kType = Type::kHolders;
  static void fields(auto& m, auto& io) { io(m.mark, m.nodes); }
};

// ADVERTISE gives each mark the first 8 `nodes` as its directory entry, and is answered by DONE.
// There may be at most kMaxMarks marks.
struct Advertise {
  static constexpr Type kType = Type::kAdvertise;
  std::string space;
  std::vector<Mark> marks;
  std::vector<NodeTag> nodes;
  static void fields(auto& m, auto& io) { io(m.space, m.marks, m.nodes); }
};

// FIND needs at least one key, and is answered by FOUND. With intent 0, all stored keys count as
// used. Intent 1 uses none. Intent 2 uses none, and prefetches them.
struct Find {
  static constexpr Type kType = Type::kFind;
  std::string space;
  std::vector<Key> keys;
  Intent intent = Intent::kUse;
  static void fields(auto& m, auto& io) { io(m.space, m.keys, m.intent); }
};

// FOUND has an outcome for every key; types/block.h has the fields' types. `awaited` is the
// position after the last stored key if a put is bringing that block, and otherwise 2^32 - 1.
// `ancestors` counts the first key's ancestors on this node. `salt` is that of the last stored key,
// and the other fields are as in PLACEMENT.
struct Found : ctxmem::Found {
  static constexpr Type kType = Type::kFound;
  static void fields(auto& m, auto& io) {
    io(m.outcomes, m.awaited, m.ancestors, m.salt, m.branches, m.prefix_bytes, m.used, m.room,
       m.open);
  }
};

// LIST_SPACES is answered by SPACES, with up to 512 of the tenant's namespaces of that model that
// hold blocks. Each namespace is sent as its fields, with no length before them.
struct ListSpaces {
  static constexpr Type kType = Type::kListSpaces;
  std::string model;
  std::string tenant;  // only between nodes
  static void fields(auto& m, auto& io) { io(m.model, m.tenant); }
};

struct Spaces {
  static constexpr Type kType = Type::kSpaces;
  static constexpr size_t kMost = 512;
  std::vector<Namespace> spaces;
  static void fields(auto& m, auto& io) { io(m.spaces); }
};

// TRACE asks for the stored blocks among the keys and their ancestors, heads first. LINEAGE answers
// with 2,048 of them from number `first` on, or with fewer at the end. The fields of its runs are
// as in a PUT, and putting the runs in order on another node rebuilds the blocks there.
struct Trace {
  static constexpr Type kType = Type::kTrace;
  std::string space;
  std::vector<Key> keys;
  uint32_t first = 0;
  static void fields(auto& m, auto& io) { io(m.space, m.keys, m.first); }
};

struct BlockRun : ctxmem::BlockRun {
  static constexpr bool kComposite = true;
  static void fields(auto& m, auto& io) {
    io(m.label.session, m.label.salt, m.label.ttl_ms, m.chain, m.parent, m.keys, m.sizes);
  }
};

struct Lineage {
  static constexpr Type kType = Type::kLineage;
  static constexpr size_t kMaxBlocks = kMaxComposites;
  std::vector<BlockRun> block_runs;
  static void fields(auto& m, auto& io) { io(m.block_runs); }
};

}  // namespace ctxmem::wire
