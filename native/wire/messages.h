// The messages of protocol version 1.
//
// These are the frames that a client of one node needs, and docs/protocol.md specifies them. The
// others are in cluster_messages.h and rdma_messages.h.
//
// A message's fields() lists its fields in their order on the wire, and frame.h gives the number of
// its type. A std::string is a `str`, a vector is a `list`, an array has no count, and an enum is
// its underlying integer. A struct within a message is its fields in order. The fields in
// io.trailing() are those that docs/protocol.md would put in brackets.
#pragma once

#include "types/block.h"
#include "wire/namespace.h"
#include "wire/rdma_messages.h"

namespace ctxmem::wire {

constexpr uint16_t kOldestVersion = 1;
constexpr uint16_t kNewestVersion = 1;

constexpr size_t kMaxLookupKeys = 65536;   // also in a SEEK, PLACE or FIND
constexpr size_t kMaxTransferKeys = 4096;  // also in a TRACE or VALIDATE
constexpr size_t kMaxMembers = 256;
constexpr size_t kMaxRegions = 4096;
constexpr size_t kMaxRegionBytes = kGiB;
constexpr size_t kMaxExtents = 65536;

// A range of the client's memory. shm: a region's number and an offset. RDMA: rkey and address.
struct RemoteRange {
  uint32_t handle;
  uint32_t length;
  uint64_t address;

  bool operator==(const RemoteRange&) const = default;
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

// The cluster as one node knows it. It is sent in WELCOME, and in answer to the empty frame ROSTER.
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
  // A strictly ordered byte that the node reads after its RDMA writes. Without one, it reads from
  // the last write.
  RemoteRange flush = {};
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
using Map = Signal<Type::kMap>;
using Release = Signal<Type::kRelease>;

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

struct Probe {
  static constexpr Type kType = Type::kProbe;
  RemoteRange range{};
  static void fields(auto& m, auto& io) { io(m.range); }
};

}  // namespace ctxmem::wire
