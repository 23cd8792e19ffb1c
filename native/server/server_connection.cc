#include "server/server_connection.h"

#include <algorithm>

#include "codec/packed_block.h"

namespace ctxmem {
namespace {

using wire::Type;

constexpr uint32_t kMaxTimeoutMs = 30'000;
constexpr size_t kSaltBytes = 16;

Millis timeout_of(const auto& request) {
  return Millis(std::min(request.timeout_ms, kMaxTimeoutMs));
}

// The most bytes of each block that a get returns.
uint32_t wanted_bytes(const auto& request) {
  const uint32_t block_bytes = wire::Namespace::block_bytes_in(request.space);
  const uint32_t length = request.span.length > 0 ? request.span.length : block_bytes;
  require(uint64_t{request.span.offset} + length <= block_bytes, Refusal::kMalformed,
          "a span ends past block_bytes");
  if (request.span_of == wire::SpanOf::kStored) return length;
  require(request.span_of == wire::SpanOf::kUnpacked && request.span.length > 0 &&
              uint64_t{request.span.offset} + length + packed::kHeaderBytes <= block_bytes,
          Refusal::kMalformed, "a span does not lie in a packed block's contents");
  return wire::reply_bytes(request.span, request.span_of);
}

template <typename T>
std::vector<T> to_vector(std::span<const T> items) {
  return {items.begin(), items.end()};
}

std::vector<Move> pair_up(std::span<const Bytes> local, std::span<const wire::RemoteRange> ranges) {
  RemoteRangeCursor remote(ranges);
  std::vector<Move> moves;
  for (const Bytes piece : local) remote.pair(piece, moves);
  return moves;
}

std::vector<Move> next_part(RangeCursor& payload, const wire::Frame& frame) {
  const wire::RemoteRange range = frame.as<wire::Part>().range;
  require(range.length > 0 && range.length <= payload.left(), Refusal::kMalformed,
          "a part is empty, or longer than the rest of the payload");
  return pair_up(payload.take(range.length), {&range, 1});
}

// Pieces that are neighbours in the arena become one extent.
std::vector<wire::Extent> extents_of(std::span<const Bytes> pieces, Bytes arena) {
  std::vector<wire::Extent> extents;
  for (const Bytes piece : pieces) {
    const uint64_t offset = address_of(piece.data()) - address_of(arena.data());
    if (!extents.empty() && extents.back().offset + extents.back().length == offset) {
      extents.back().length += piece.size();
    } else if (!piece.empty()) {
      extents.push_back({offset, piece.size()});
    }
  }
  return extents;
}

}  // namespace

ServerConnection::ServerConnection(Socket socket, Services& services, Admit admit)
    : socket_(std::move(socket)), services_(services), admit_(std::move(admit)) {}

void ServerConnection::evict() {
  wire::send_refusal(socket_, {greeted_ ? Refusal::kEvicted : Refusal::kLimit,
                               "the node has reached max_connections, and this one was idle"});
  socket_.interrupt();
}

bool ServerConnection::serve() {
  const auto refuse = [this](const Refusal& refusal) {
    ++(refusal.code() == Refusal::kDenied ? services_.denials : services_.refusals);
    services_.journal.write(Journal::kWarning, std::string("refused a client: ") + refusal.what());
    wire::send_refusal(socket_, refusal);
  };
  try {
    do {
      brief_ = true;
      greeted_ ? dispatch(wire::receive_frame(socket_)) : greet();
    } while (brief_ ? socket_.spin_for_input(Socket::kForRequest) : socket_.has_buffered());
    return true;
  } catch (const NodeFull& refusal) {
    wire::send_refusal(socket_, refusal);  // The table of connections counts and logs these.
  } catch (const Refusal& refusal) {
    refuse(refusal);
  } catch (const Untrusted& error) {
    ++services_.denials;
    services_.journal.write(Journal::kWarning, std::string("refused a client: ") + error.what());
  } catch (const Stalled&) {
    ++services_.stalls;
    services_.journal.write(Journal::kWarning, "dropped a client that stalled inside a request");
  } catch (const Broken&) {
    return false;                          // the usual way for a client to leave
  } catch (const std::exception& error) {  // the system is out of memory or descriptors
    refuse({Refusal::kLimit, error.what()});
  }
  return false;
}

void ServerConnection::dispatch(const wire::Frame& frame) {
  require(!principal_->revoked, Refusal::kDenied, "the token has been revoked");
  if (frame.type == Type::kRoster) {
    frame.as<wire::Roster>();
    return wire::send(socket_, services_.members.get());
  }
  require(principal_->role != Grant::Role::kOperator, Refusal::kDenied,
          "an operator's token reaches no blocks");
  require(!greeting_only_, Refusal::kMalformed, "the connection was opened only to greet");
  if (answer_query(frame)) return;
  Store& store = services_.store;
  switch (frame.type) {
    case Type::kOutcomeReport:
      store.count_lookups(principal_->tenant, frame.as<wire::OutcomeReport>().counts);
      return wire::send(socket_, wire::Done{});
    case Type::kValidate: {
      const auto query = checked<wire::Validate>(frame, wire::kMaxTransferKeys);
      return wire::send(socket_, wire::Versions{store.versions(query.space, query.keys)});
    }
    case Type::kTrace:
      return trace(checked<wire::Trace>(frame, wire::kMaxTransferKeys));
    case Type::kGet:
      return get(checked<wire::Get>(frame, wire::kMaxTransferKeys));
    case Type::kOpen:
      return open(checked<wire::Open>(frame, wire::kMaxTransferKeys));
    case Type::kMap:
      frame.as<wire::Map>();
      return send_arena();
    case Type::kLease:
      return lend(checked<wire::Lease>(frame, wire::kMaxTransferKeys));
    case Type::kPut:
      return put(checked<wire::Put>(frame, wire::kMaxTransferKeys));
    case Type::kFlush: {
      const Latency::Timer timer(services_.latencies.flush);
      const auto request = frame.as<wire::Flush>();
      const auto [state, losses] = store.flush(request.ticket, timeout_of(request));
      return wire::send(socket_, wire::Flushed{state, losses});
    }
    case Type::kSessionRequest:
      return session_call(frame.as<wire::SessionRequest>());
    case Type::kShare:
      shm().share(frame.as<wire::Share>(), socket_.take_descriptor());
      return wire::send(socket_, wire::Done{});
    case Type::kUnshare:
      return shm().unshare(frame.as<wire::Unshare>().handle);
    case Type::kRdmaConnect:
      return connect_rdma(frame.as<wire::RdmaConnect>());
    default: {
      const wire::RemoteRange target = frame.as<wire::Probe>().range;
      require(target.length == sizeof(uint64_t), Refusal::kMalformed, "a probe is 8 bytes long");
      mover().probe(target, services_.welcome.boot_id);
      return wire::send(socket_, wire::Done{});
    }
  }
}

void ServerConnection::greet() {
  const bool local = socket_.local_address().family() == AF_UNIX;
  const auto tls = local ? nullptr : services_.tls.get();
  const bool exposed = tls && !socket_.start_tls(*tls);
  // The HELLO is read even if it will be refused, since closing with unread bytes would reset the
  // connection and lose the refusal.
  const auto hello = wire::receive_frame(socket_, wire::kMaxHello).as<wire::Hello>();
  require(!exposed, Refusal::kDenied, "the node needs TLS");
  wire::Welcome welcome = services_.welcome;
  welcome.version = std::min(hello.newest_version, wire::kNewestVersion);
  if (welcome.version < std::max(hello.oldest_version, wire::kOldestVersion)) {
    throw Refusal(Refusal::kVersion, "the client speaks protocol versions " +
                                         std::to_string(hello.oldest_version) + " to " +
                                         std::to_string(hello.newest_version) + ", the node " +
                                         std::to_string(wire::kOldestVersion) + " to " +
                                         std::to_string(wire::kNewestVersion));
  }
  principal_ = local ? services_.authenticator.by_ticket(hello.token, unix_peer(socket_))
                     : services_.authenticator.by_token(hello.token);
  const auto purpose =
      hello.purpose > wire::Purpose::kDiagnosis ? wire::Purpose::kUnstated : hello.purpose;
  admit_(*principal_, purpose);
  greeted_ = true;
  reads_ahead_ = hello.reads_ahead;
  greeting_only_ = purpose == wire::Purpose::kGreeting;
  welcome.shm_ticket = local ? hello.token : new_ticket(tls != nullptr, purpose);
  if (local) mover_ = std::make_unique<ShmMover>(services_.files, principal_->tenant);
  welcome.offers_arena = offers_arena_ = local && may_map_arena();
  welcome.shm_proof = principal_->proof;
  welcome.reaches_blocks = principal_->role != Grant::Role::kOperator;
  welcome.members = services_.members.get();
  if (services_.nics && !local) welcome.ports = services_.nics->ports();
  wire::send(socket_, welcome);
}

std::string ServerConnection::new_ticket(bool over_tls, wire::Purpose purpose) const {
  if (services_.authenticator.open() && !over_tls) {
    return Authenticator::ticket(*principal_, Authenticator::kAnyProcess);
  }
  // Finding the peer's process takes milliseconds, so only those who may use the ticket pay that.
  const bool needed = principal_->role != Grant::Role::kOperator &&
                      (purpose == wire::Purpose::kUnstated || purpose == wire::Purpose::kGreeting);
  return Authenticator::ticket(*principal_, needed ? tcp_peer(socket_) : std::nullopt);
}

void ServerConnection::trace(const wire::Trace& request) {
  wire::Lineage reply;
  for (BlockRun& block_run : services_.store.lineage(request.space, request.keys, request.first,
                                                     wire::Lineage::kMaxBlocks)) {
    reply.block_runs.push_back({std::move(block_run)});
  }
  wire::send(socket_, reply);
}

Lease ServerConnection::read(const auto& request, wire::Blocks& reply) {
  brief_ = request.keys.size() * wanted_bytes(request) <= Socket::kBriefBytes;
  Portion portion{request.span.offset, request.span.length};
  if (request.span_of == wire::SpanOf::kUnpacked) {
    portion.unpacked_bytes = wire::Namespace::block_bytes_in(request.space) - packed::kHeaderBytes;
  }
  // A block that is read by layers saves its tokens only once, and one that another node reads
  // saves none.
  if (portion.offset == 0 && principal_->role != Grant::Role::kNode) {
    portion.tokens = wire::Namespace::decode_with_tenant(request.space).tokens_saved();
  }
  Lease lease = services_.store.read(request.space, request.keys, timeout_of(request), portion);
  reply = {to_vector(lease.statuses()), to_vector(lease.sizes())};
  if (reads_ahead_ && lease.crowded()) wire::send(socket_, wire::Crowded{});
  return lease;
}

void ServerConnection::get(const wire::Get& request) {
  const Latency::Timer timer(services_.latencies.get);
  wire::Blocks reply;
  std::optional<Lease> lease(read(request, reply));
  if (!mover_) return wire::send(socket_, reply, lease->all_pieces());

  const uint32_t stride = wanted_bytes(request);
  RemoteRangeCursor remote(request.ranges);
  std::vector<Move> moves;
  for (size_t i = 0; i < lease->count(); ++i) {
    for (const Bytes piece : lease->pieces(i)) remote.pair(piece, moves);
    remote.skip(stride - reply.sizes[i]);
  }
  mover_->push(moves, request.flush);
  lease.reset();
  wire::send(socket_, reply);
}

void ServerConnection::open(const wire::Open& request) {
  const Latency::Timer timer(services_.latencies.get);
  mover();  // refuses a TCP connection before anything is pinned
  wire::Blocks reply;
  const Lease lease = read(request, reply);
  wire::send(socket_, reply);
  push_parts(lease);
}

void ServerConnection::push_parts(const Lease& lease) {
  for (RangeCursor payload(lease.all_pieces()); payload.left() > 0;) {
    mover().push(next_part(payload, next_step()), {});
    wire::send(socket_, wire::Done{});
  }
}

// A mapping shows every tenant's blocks. Root and the node's own user get it whatever their token,
// since they can read the node's files and memory in any case.
bool ServerConnection::may_map_arena() const {
  return is_own_user_or_root(unix_peer(socket_).uid) ||
         (principal_->role == Grant::Role::kTenant &&
          services_.dram_readers.get().contains(principal_->tenant));
}

void ServerConnection::send_arena() {
  require(offers_arena_, Refusal::kDenied, "this connection may not map the arena");
  const ArenaFile& file = services_.store.arena_file();
  socket_.send(wire::encode(wire::Arena{file.arena_offset(), file.arena().size()}), {},
               file.read_only_fd());
}

// The client copies from its own mapping. DONE tells it that the blocks were still pinned when its
// RELEASE arrived. If it stalls, the lease ends with the connection, so it never gets that DONE.
void ServerConnection::lend(const wire::Lease& request) {
  const Latency::Timer timer(services_.latencies.get);
  require(offers_arena_, Refusal::kDenied, "this connection may not map the arena");
  wire::Blocks blocks;
  std::optional<Lease> lease(read(request, blocks));
  wire::Leased reply{std::move(blocks.statuses), std::move(blocks.sizes),
                     extents_of(lease->all_pieces(), services_.store.arena_file().arena())};
  if (reply.extents.size() > wire::kMaxExtents) reply.extents.clear();
  wire::send(socket_, reply);
  if (reply.extents.empty()) return push_parts(*lease);

  if (brief_) socket_.spin_for_input(Socket::kForRequest);
  wire::receive<wire::Release>(socket_);
  services_.mapped_bytes += RangeCursor(lease->all_pieces()).left();
  lease.reset();
  brief_ = true;  // The client's next window follows this answer within microseconds.
  wire::send(socket_, wire::Done{});
}

// A client learns only from our answer which of its memory we need, and shares it then.
wire::Frame ServerConnection::next_step() {
  for (;;) {
    wire::Frame frame = wire::receive_frame(socket_);
    if (frame.type != Type::kShare && frame.type != Type::kUnshare) return frame;
    dispatch(frame);
  }
}

void ServerConnection::put(const wire::Put& request) {
  const Latency::Timer timer(services_.latencies.put);
  const uint32_t block_bytes = wire::Namespace::block_bytes_in(request.space);
  const auto fits = [&](uint32_t size) { return size > 0 && size <= block_bytes; };
  require(request.sizes.size() == request.keys.size() && std::ranges::all_of(request.sizes, fits),
          Refusal::kMalformed, "each key needs a size between 1 and block_bytes");
  require(request.parent.size() <= 1, Refusal::kMalformed, "a put has at most one parent");
  require(request.label.session.size() <= wire::kMaxText, Refusal::kLimit, "a session is too long");
  require(request.label.salt.empty() || request.label.salt.size() == kSaltBytes,
          Refusal::kMalformed, "a salt digest is 16 bytes long");
  brief_ = request.keys.size() * block_bytes <= Socket::kBriefBytes;

  if (request.replicated) services_.replicated.note(request.space);
  const auto parent = request.parent.empty() ? std::nullopt : std::optional(request.parent[0]);
  Reservation reservation = services_.store.reserve(
      {request.space, request.label, request.chain, parent, request.keys, request.sizes},
      timeout_of(request));
  const auto report = [&] {
    wire::send(socket_, wire::PutState{reservation.receipt(), to_vector(reservation.statuses())});
  };
  report();
  if (reservation.all_pieces().empty()) return;
  fill(RangeCursor(reservation.all_pieces()));
  services_.store.commit(reservation);
  report();
}

void ServerConnection::fill(RangeCursor payload) {
  wire::Frame step = next_step();
  for (; step.type == Type::kPart; step = next_step()) {
    mover().pull(next_part(payload, step));
    wire::send(socket_, wire::Done{});
  }
  const auto request = step.as<wire::Fill>();
  const std::vector<Bytes> rest = payload.take(payload.left());
  if (mover_) {
    mover_->pull(pair_up(rest, request.ranges));
  } else {
    socket_.receive(rest);
  }
  // If the node was slow, the client may have given up and reused its buffer during the read. Its
  // COMMIT says that it has not.
  if (request.confirm) {
    wire::send(socket_, wire::Done{});
    wire::receive<wire::Commit>(socket_);
  }
}

void ServerConnection::session_call(const wire::SessionRequest& request) {
  require(request.session.size() <= wire::kMaxText, Refusal::kLimit, "a session is too long");
  require(!request.session.empty() && request.action <= SessionAction::kPerson, Refusal::kMalformed,
          "a session is empty, or the action is unknown");
  const auto reply = services_.store.session_call(request.session, request.action,
                                                  request.duration_ms, principal_->tenant);
  wire::send(socket_, wire::SessionResult{reply.status, static_cast<uint32_t>(reply.blocks)});
}

void ServerConnection::connect_rdma(const wire::RdmaConnect& theirs) {
  require(services_.nics != nullptr, Refusal::kTransport, "the node has no RDMA");
  require(!mover_, Refusal::kMalformed, "the connection has a mover already");
  wire::RdmaConnect ours;
  mover_ = services_.nics->accept(theirs, socket_, ours);
  wire::send(socket_, ours);
}

Mover& ServerConnection::mover() {
  require(mover_ != nullptr, Refusal::kMalformed, "a TCP connection has no ranges");
  return *mover_;
}

ShmMover& ServerConnection::shm() {
  auto* shm = dynamic_cast<ShmMover*>(mover_.get());
  if (shm == nullptr) throw Refusal(Refusal::kMalformed, "only the Unix socket can share memory");
  return *shm;
}

}  // namespace ctxmem
