// The messages of protocol version 1.
//
// docs/protocol.md specifies the frames that a client of one node needs. The comments here specify
// the others: those for clusters, for reading ahead and for RDMA.
//
// A message's fields() lists its fields in their order on the wire, and frame.h gives the number of
// its type. A std::string is a `str`, a vector is a `list`, an array has no count, and an enum is
// its underlying integer. A struct within a message is its fields in order. The fields in
// io.trailing() are those that docs/protocol.md would put in brackets.
#pragma once

#include "routing/marks.h"
#include "wire/frame.h"

namespace ctxmem::wire {

constexpr uint16_t kOldestVersion = 1;
constexpr uint16_t kNewestVersion = 1;

constexpr size_t kMaxLookupKeys = 65536;   // also in a SEEK, PLACE or FIND
constexpr size_t kMaxTransferKeys = 4096;  // also in a TRACE or VALIDATE
constexpr size_t kMaxText = 1024;          // bytes in a session, or in one field of a namespace
constexpr size_t kMaxMembers = 256;
constexpr size_t kMaxRegions = 4096;
constexpr size_t kMaxRegionBytes = kGiB;
constexpr size_t kMaxExtents = 65536;
constexpr size_t kMaxPorts = 256;

// A range of the client's memory. shm: a region's number and an offset. RDMA: rkey and address.
struct RemoteRange {
  uint32_t handle;
  uint32_t length;
  uint64_t address;

  bool operator==(const RemoteRange&) const = default;
};

enum class Fabric : uint8_t { kInfiniBand = 0, kRoceV1 = 1, kRoceV2 = 2 };
using Gid = std::array<uint8_t, 16>;

// One address of one of a node's RDMA ports. Addresses of the same port have the same number.
// A WELCOME lists the ports that work now.
struct Port {
  uint8_t number;
  Fabric fabric;
  Gid gid;

  bool operator==(const Port&) const = default;
};

// How one end sets up its queue pairs and registrations; see docs/rdma.md. A WELCOME that leaves
// this out stands for the defaults here, so its ack_timeout is 14 and not 0.
struct FabricOptions {
  static constexpr bool kComposite = true;
  uint8_t traffic_class = 0;
  uint8_t service_level = 0;
  uint16_t partition_key = 0;  // 0: the first in the port's table
  uint8_t ack_timeout = 14;    // 4.096 us times 2 to this power
  bool relaxed_ordering = false;

  bool operator==(const FabricOptions&) const = default;
  static void fields(auto& m, auto& io) {
    io(m.traffic_class, m.service_level, m.partition_key, m.ack_timeout, m.relaxed_ordering);
  }
};

// The decoded form of the `space` field.
struct Namespace {
  static constexpr bool kComposite = true;
  uint32_t block_bytes = 0;
  uint32_t block_tokens = 0;
  std::string model, dtype, layout, shard, group;

  // Throws Refusal unless the encoding is whole and within the limits.
  static Namespace decode(std::string_view space);
  std::string encode() const;
  // The tokens that a hit saves. An engine spreads a token over several namespaces, so only the one
  // of rank 0 and full attention gives block_tokens, and the others give 0.
  uint32_t tokens_saved() const { return is_primary() ? block_tokens : 0; }
  // Whether it is the first of an engine's shards and groups, which are stored and lost together.
  bool is_primary() const;
  // Whether `name` is the model's, with or without its revision or its organisation.
  bool is_of(std::string_view name) const;
  // Inside a node, and between nodes, the tenant's name follows the encoding. Throws Refusal.
  static std::string_view tenant_in(std::string_view space);
  static Namespace decode_with_tenant(std::string_view space) {
    return decode(space.substr(0, space.size() - tenant_in(space).size()));
  }
  static void fields(auto& m, auto& io) {
    io(m.block_bytes, m.block_tokens, m.model, m.dtype, m.layout, m.shard, m.group);
  }
};

struct Error {
  static constexpr Type kType = Type::kError;
  Refusal::Code code = Refusal::kMalformed;
  std::string message;
  static void fields(auto& m, auto& io) { io(m.code, m.message); }
};

// Why a client opens a connection. A full node decides by this which ones to refuse or to evict.
enum class Purpose : uint8_t {
  kUnstated = 0,   // The client may not know how to repeat a request after an eviction.
  kMain = 1,       // A call cannot go on without it.
  kSpare = 2,      // It only adds speed.
  kGreeting = 3,   // The client wants only the WELCOME.
  kDiagnosis = 4,  // An operator tests the node.
};

struct Hello {
  static constexpr Type kType = Type::kHello;
  uint16_t oldest_version = kOldestVersion;
  uint16_t newest_version = kNewestVersion;
  std::string token;
  Purpose purpose = Purpose::kUnstated;
  bool reads_ahead = false;  // whether the node may send CROWDED
  static void fields(auto& m, auto& io) {
    io(m.oldest_version, m.newest_version, m.token);
    io.trailing(m.purpose, m.reads_ahead);
  }
};

struct Endpoint {
  static constexpr bool kComposite = true;
  std::string host;  // empty: none
  uint16_t port = 0;

  auto operator<=>(const Endpoint&) const = default;
  std::string text() const;
  static void fields(auto& m, auto& io) { io(m.host, m.port); }
};

// The cluster as one node knows it, in WELCOME and as the answer to ROSTER, which is empty.
// `self` is the node's own entry in `all`. A node that is on its own has no members.
struct Members {
  static constexpr Type kType = Type::kMembers;
  static constexpr bool kComposite = true;
  Endpoint self;
  Endpoint backing;  // the node that this one demotes to
  std::vector<Endpoint> all;
  uint16_t absent = 0;  // nodes that may hold blocks, and have lost their lease

  bool operator==(const Members&) const = default;
  static void fields(auto& m, auto& io) { io(m.self, m.backing, m.all, m.absent); }
};

struct Welcome {
  static constexpr Type kType = Type::kWelcome;
  uint16_t version = 0;
  uint64_t boot_id = 0;
  uint16_t connections = 0;
  uint16_t control_port = 0;
  uint16_t metrics_port = 0;
  bool rdma = false;
  std::string shm_socket;
  std::string shm_ticket;
  std::string shm_proof;
  bool reaches_blocks = false;
  Members members;
  bool offers_arena = false;  // whether this connection may send MAP and LEASE
  // Whether the node knows the frames and trailing fields that the first release lacks.
  bool extended = false;
  FabricOptions fabric = {};
  std::vector<Port> ports = {};
  static void fields(auto& m, auto& io) {
    io(m.version, m.boot_id, m.connections, m.control_port, m.metrics_port, m.rdma, m.shm_socket,
       m.shm_ticket, m.shm_proof, m.reaches_blocks, m.members);
    io.trailing(m.offers_arena, m.extended, m.fabric, m.ports);
  }
};

template <Type kWhich>
struct Query {
  static constexpr Type kType = kWhich;
  std::string space;
  std::vector<Key> keys;
  static void fields(auto& m, auto& io) { io(m.space, m.keys); }
};
using Lookup = Query<Type::kLookup>;
using Exists = Query<Type::kExists>;
using Peek = Query<Type::kPeek>;
using Place = Query<Type::kPlace>;
using Validate = Query<Type::kValidate>;

// The answer to VALIDATE, which lets a client read ahead.
//
// If a HELLO has `reads_ahead` and a purpose other than 0, the node may send the empty frame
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

struct Prefix {
  static constexpr Type kType = Type::kPrefix;
  uint32_t count = 0;
  static void fields(auto& m, auto& io) { io(m.count); }
};

struct Presence {
  static constexpr Type kType = Type::kPresence;
  std::vector<Status> statuses;
  static void fields(auto& m, auto& io) { io(m.statuses); }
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

// The bytes of each block that a get wants. A length of 0 stands for the whole block.
struct Span {
  uint32_t offset = 0;
  uint32_t length = 0;
};

// What the span of a get counts.
enum class SpanOf : uint32_t {
  kStored = 0,
  kUnpacked = 1,  // The blocks are packed, and the node sends the excerpts that hold the span.
};

struct Get {
  static constexpr Type kType = Type::kGet;
  std::string space;
  uint32_t timeout_ms = 0;
  std::vector<Key> keys;
  std::vector<RemoteRange> ranges;
  Span span = {};
  SpanOf span_of = SpanOf::kStored;
  RemoteRange flush = {};  // what the node reads after its RDMA writes, if not the last of them
  static void fields(auto& m, auto& io) {
    io(m.space, m.timeout_ms, m.keys, m.ranges, m.span);
    io.trailing(m.span_of, m.flush);
  }
};

// A get that only pins its blocks. Further frames move the bytes, or end the lease.
template <Type kWhich>
struct PinningGet {
  static constexpr Type kType = kWhich;
  std::string space;
  uint32_t timeout_ms = 0;
  std::vector<Key> keys;
  Span span = {};
  SpanOf span_of = SpanOf::kStored;
  static void fields(auto& m, auto& io) {
    io(m.space, m.timeout_ms, m.keys, m.span);
    io.trailing(m.span_of);
  }
};
using Open = PinningGet<Type::kOpen>;
using Lease = PinningGet<Type::kLease>;

// The most bytes of each block that a get with a span can return.
uint32_t reply_bytes(Span span, SpanOf span_of);

// Where the arena lies in the file whose descriptor comes with this frame.
struct Arena {
  static constexpr Type kType = Type::kArena;
  uint64_t offset = 0;
  uint64_t size = 0;
  static void fields(auto& m, auto& io) { io(m.offset, m.size); }
};

// A range of the arena.
struct Extent {
  uint64_t offset;
  uint64_t length;
};

// The extents, end to end, hold the blocks that are ok. If the blocks lie in more than kMaxExtents,
// there are none, and the request goes on as an OPEN.
struct Leased {
  static constexpr Type kType = Type::kLeased;
  std::vector<Status> statuses;
  std::vector<uint32_t> sizes;
  std::vector<Extent> extents;
  static void fields(auto& m, auto& io) { io(m.statuses, m.sizes, m.extents); }
};

struct Part {
  static constexpr Type kType = Type::kPart;
  RemoteRange range{};
  static void fields(auto& m, auto& io) { io(m.range); }
};

struct Blocks {
  static constexpr Type kType = Type::kBlocks;
  std::vector<Status> statuses;
  std::vector<uint32_t> sizes;
  std::string padding = {};
  static void fields(auto& m, auto& io) { io(m.statuses, m.sizes, m.padding); }
};

struct Put {
  static constexpr Type kType = Type::kPut;
  std::string space;
  uint32_t timeout_ms = 0;
  Label label;
  bool chain = true;
  std::vector<Key> parent;  // none or one
  std::vector<Key> keys;
  std::vector<uint32_t> sizes;
  bool replicated = false;  // whether the client keeps this namespace on two nodes
  static void fields(auto& m, auto& io) {
    io(m.space, m.timeout_ms, m.label.session, m.label.salt, m.label.ttl_ms, m.chain, m.parent,
       m.keys, m.sizes);
    io.trailing(m.replicated);
  }
};

struct PutState {
  static constexpr Type kType = Type::kPutState;
  Receipt receipt;
  std::vector<Status> statuses;
  static void fields(auto& m, auto& io) { io(m.receipt.ticket, m.receipt.losses, m.statuses); }
};

struct Fill {
  static constexpr Type kType = Type::kFill;
  bool confirm = false;
  std::vector<RemoteRange> ranges;
  std::string padding = {};
  static void fields(auto& m, auto& io) { io(m.confirm, m.ranges, m.padding); }
};

template <Type kWhich>
struct Signal {
  static constexpr Type kType = kWhich;
  static void fields(auto& /*m*/, auto& /*io*/) {}
};
using Commit = Signal<Type::kCommit>;
using Done = Signal<Type::kDone>;
using Roster = Signal<Type::kRoster>;
using Map = Signal<Type::kMap>;
using Release = Signal<Type::kRelease>;
using Crowded = Signal<Type::kCrowded>;

struct Flush {
  static constexpr Type kType = Type::kFlush;
  uint32_t timeout_ms = 0;
  uint64_t ticket = 0;
  static void fields(auto& m, auto& io) { io(m.timeout_ms, m.ticket); }
};

struct Flushed {
  static constexpr Type kType = Type::kFlushed;
  FlushState state = FlushState::kFailed;
  uint64_t losses = 0;
  static void fields(auto& m, auto& io) { io(m.state, m.losses); }
};

struct SessionRequest {
  static constexpr Type kType = Type::kSessionRequest;
  std::string session;
  SessionAction action{};
  uint64_t duration_ms = 0;
  static void fields(auto& m, auto& io) { io(m.session, m.action, m.duration_ms); }
};

struct SessionResult {
  static constexpr Type kType = Type::kSessionResult;
  Status status = Status::kOk;
  uint32_t blocks = 0;
  static void fields(auto& m, auto& io) { io(m.status, m.blocks); }
};

struct Share {
  static constexpr Type kType = Type::kShare;
  uint32_t handle = 0;
  bool staging = false;
  static void fields(auto& m, auto& io) { io(m.handle, m.staging); }
};

struct Unshare {
  static constexpr Type kType = Type::kUnshare;
  uint32_t handle = 0;
  static void fields(auto& m, auto& io) { io(m.handle); }
};

// One end of a queue pair. The client sends its own, and the node answers with its own.
// movers/rdma.h gives the steps around this exchange.
//
//   fabric       The kind of GID. It is the gid_type of ibv_query_gid_ex; ibv_query_gid_type
//                numbers the kinds differently.
//   gid          The GID in network order, as ibv_query_gid gives it.
//   lid          The port's LID, or 0 on RoCE.
//   queue_pair   The queue pair's number.
//   first_psn    The first packet sequence number, which is 24 random bits.
//   mtu          The port's active MTU in bytes, from 256 to 4,096, and not the ibv_mtu enumerator.
//   max_reads    The limit on READs in flight, at least 1. A client sends max_qp_rd_atom capped at
//                255, or less.
//   max_message  The port's max_msg_sz, at least the MTU. The node splits transfers to fit.
struct RdmaConnect {
  static constexpr Type kType = Type::kRdmaConnect;
  Fabric fabric{};
  Gid gid{};
  uint16_t lid = 0;
  uint32_t queue_pair = 0;
  uint32_t first_psn = 0;
  uint16_t mtu = 0;
  uint8_t max_reads = 0;
  uint32_t max_message = 0;
  Gid wanted_gid = {};  // the address of the node's that the client asks for; zero: any
  static void fields(auto& m, auto& io) {
    io(m.fabric, m.gid, m.lid, m.queue_pair, m.first_psn, m.mtu, m.max_reads, m.max_message);
    io.trailing(m.wanted_gid);
  }
};

struct Probe {
  static constexpr Type kType = Type::kProbe;
  RemoteRange range{};
  static void fields(auto& m, auto& io) { io(m.range); }
};

}  // namespace ctxmem::wire
