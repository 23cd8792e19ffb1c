#include "client/connection.h"

#include <numeric>
#include <system_error>

#include "base/copy.h"

namespace ctxmem {
namespace {

// A part is small enough to still be in the cache for its second copy.
constexpr size_t kPartBytes = kMiB;
// A put was a tenth faster with parts of this size, which halve the round trips.
constexpr size_t kPutPartBytes = 2 * kMiB;
// Each block in a scratch region starts on a cache line.
constexpr size_t kScratchAlignment = 64;

// The CPU would fault on a GPU's addresses. This happens only if they are unregistered under a
// call.
void require_reach(const Layout& layout, bool by_nic) {
  if (layout.on_gpu && !by_nic) throw Refusal(Refusal::kTransport, "no NIC reaches the GPU");
}

// A node that is full may say so before any handshake.
[[noreturn]] void throw_plain_refusal(Socket& socket) {
  try {
    wire::receive_frame(socket);
  } catch (const Refusal& refusal) {
    if (refusal.code() == Refusal::kLimit) throw;
  }
  throw Refusal(Refusal::kDenied, "the node does not use TLS");
}

}  // namespace

std::vector<uint32_t> wanted_sizes(const wire::PutState& reserved,
                                   std::span<const uint32_t> sizes) {
  std::vector<uint32_t> wanted(reserved.statuses.size());
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (reserved.statuses[i] == Status::kWanted) wanted[i] = sizes[i];
  }
  return wanted;
}

Connection::Connection(const Address& address, const Credentials& credentials,
                       const Timeouts& timeouts, ClientStats& stats, wire::Purpose purpose)
    : socket_(Socket::connect(address, timeouts)),
      stats_(stats),
      transport_(address.family() == AF_UNIX ? Transport::kShm : Transport::kTcp),
      spare_(purpose == wire::Purpose::kSpare) {
  try {
    if (credentials.tls != nullptr && !socket_.start_tls(*credentials.tls, credentials.host)) {
      throw_plain_refusal(socket_);
    }
    send(wire::encode(
        wire::Hello{.token = credentials.token, .purpose = purpose, .reads_ahead = true}));
    welcome_ = wire::receive<wire::Welcome>(socket_);
  } catch (const Refusal& refusal) {
    if (refusal.code() == Refusal::kLimit) throw NodeFull(refusal.what());
    throw;
  }
  expect_of_node(welcome_.version >= wire::kOldestVersion &&
                 welcome_.version <= wire::kNewestVersion);
}

void Connection::check_open() {
  if (!socket_.readable()) return;
  wire::receive_frame(socket_);
  throw Broken("the node sent a frame that answers no request");
}

void Connection::send(ConstBytes frame, int descriptor) {
  // A Unix socket delivers in order and loses nothing, so there the notice always arrives.
  if (welcome_.version != 0 && transport_ != Transport::kShm) socket_.expect_answer();
  try {
    socket_.send(frame, {}, descriptor);
  } catch (const Broken&) {
    check_open();
    throw;
  }
}

void Connection::switch_to_rdma(std::shared_ptr<const Link> link,
                                const wire::FabricOptions& options) {
  link_ = std::move(link);
  ordering_ = rdma::ordering_of(options);
  queue_pair_ = link_->device->create_queue_pair(link_->local, rdma::Role::kTarget, options);
  wire::RdmaConnect ours = queue_pair_->endpoint();
  ours.wanted_gid = link_->remote;
  queue_pair_->connect(ask<wire::RdmaConnect>(ours));
  transport_ = Transport::kRdma;
}

void Connection::use_arena(std::shared_ptr<ArenaSlot> slot) {
  if (transport_ != Transport::kShm || !welcome_.offers_arena) return;
  arena_slot_ = std::move(slot);
  arena_ = arena_slot_->find();
}

void Connection::prove_path() {
  wire::RemoteRange target = staging(sizeof(uint64_t));
  target.length = sizeof(uint64_t);
  ask<wire::Done>(wire::Probe{target});
  if (std::memcmp(staging_->bytes().data(), &welcome_.boot_id, target.length) != 0) {
    throw Refusal(Refusal::kTransport, "the node's test write did not arrive");
  }
}

bool Connection::probe(uintptr_t word) {
  const Backing backing = AddressMap::instance().find(word);
  auto target = backing.region ? expose(backing.region) : std::nullopt;
  if (!target) return false;
  target->address += backing.offset + (word - backing.begin);
  target->length = sizeof(uint64_t);
  ask<wire::Done>(wire::Probe{*target});
  return true;
}

std::optional<wire::RemoteRange> Connection::expose(const std::shared_ptr<Region>& region,
                                                    wire::RemoteRange* flush) {
  if (transport_ == Transport::kRdma) {
    std::string refusal;
    const auto ordering = flush != nullptr ? ordering_ : rdma::Ordering::kStrict;
    const auto keys = region->rkeys(link_->device, ordering, refusal);
    if (!refusal.empty()) stats_.journal.write(Journal::kWarning, refusal);
    if (!keys) return std::nullopt;
    const uintptr_t start = address_of(region->bytes().data());
    if (flush != nullptr && keys->flush != keys->data) *flush = {keys->flush, 1, start};
    return wire::RemoteRange{keys->data, 0, start};
  }
  if (transport_ != Transport::kShm || !region->file()) return std::nullopt;
  if (!shared_.contains(region->number())) {
    drop_dead_regions();
    const bool is_staging = region == staging_;
    if (!is_staging && shared_.size() + 1 >= wire::kMaxRegions) return std::nullopt;
    send(wire::encode(wire::Share{region->number(), is_staging}), region->file().get());
    wire::receive<wire::Done>(socket_);
    shared_[region->number()] = region;
  }
  return wire::RemoteRange{region->number(), 0, 0};
}

bool Connection::reaches(uintptr_t address) {
  const auto region = AddressMap::instance().find(address).region;
  wire::RemoteRange flush{};
  return region && expose(region, &flush);
}

bool Connection::reaches(std::span<const Bytes> ranges) {
  wire::RemoteRange flush{};
  Plan plan = new_plan(false, flush);
  for (const Bytes range : ranges) plan.add(0, 0, range);
  return plan.staging_bytes() == 0;
}

void Connection::drop_dead_regions() {
  std::erase_if(shared_, [&](const auto& entry) {
    if (!entry.second.expired()) return false;
    send(wire::encode(wire::Unshare{entry.first}));
    return true;
  });
}

const std::shared_ptr<Region>& Connection::scratch(size_t size) {
  if (!staging_ || staging_->bytes().size() < size) {
    try {
      staging_ = Region::shared(std::bit_ceil(size));
    } catch (const std::system_error& error) {
      throw Refusal(Refusal::kTransport, error.what());
    }
  }
  return staging_;
}

wire::RemoteRange Connection::expose_scratch(const std::shared_ptr<Region>& region) {
  const auto seen_at = expose(region);
  if (!seen_at) throw Refusal(Refusal::kTransport, "cannot register a staging buffer");
  return *seen_at;
}

wire::RemoteRange Connection::staging(size_t size) { return expose_scratch(scratch(size)); }

void Connection::stage(Plan& plan, const Layout& layout) {
  if (plan.staging_bytes() == 0) return;
  require_reach(layout, false);
  const wire::RemoteRange seen_at = staging(plan.staging_bytes());
  plan.stage_in(staging_->bytes(), seen_at);
}

Plan Connection::new_plan(bool whole_pages, wire::RemoteRange& flush) {
  return {[this, &flush](const auto& region) { return expose(region, &flush); }, whole_pages};
}

uint32_t Connection::timeout_ms() const {
  const auto left = std::chrono::floor<Millis>(socket_.timeouts.deadline - Steady::now());
  const int64_t millis = std::min(left, socket_.timeouts.timeout).count();
  return static_cast<uint32_t>(std::clamp<int64_t>(millis * 3 / 4, 0, UINT32_MAX));
}

template <typename Reply>
Reply Connection::receive_blocks(size_t asked, wire::Span span, wire::SpanOf span_of) {
  const uint32_t longest = wire::reply_bytes(span, span_of);
  if (asked * longest <= Socket::kBriefBytes) socket_.spin_for_input(Socket::kForReply);
  wire::Frame frame = wire::receive_frame(socket_);
  crowded_ = frame.type == wire::Type::kCrowded;
  if (crowded_) frame = wire::receive_frame(socket_);
  auto reply = frame.as<Reply>();
  expect_of_node(reply.statuses.size() <= asked && reply.sizes.size() == reply.statuses.size());
  for (size_t i = 0; i < reply.sizes.size(); ++i) {
    // A short block may end before the span starts.
    const bool ok = reply.statuses[i] == Status::kOk;
    expect_of_node(reply.sizes[i] <= (ok ? longest : 0) &&
                   (reply.sizes[i] > 0 || !ok || span.offset > 0));
  }
  return reply;
}

bool Connection::goes_in_parts(const Layout& layout, size_t first, size_t bytes) {
  if (transport_ == Transport::kTcp || layout.on_gpu || bytes <= kPartBytes) return false;
  return !reaches(address_of(layout.start(first)));
}

wire::RemoteRange Connection::part_of_staging(size_t size) {
  wire::RemoteRange part = staging(std::max(kPartBytes, size));
  part.length = static_cast<uint32_t>(size);
  stats_.staged_bytes += size;
  return part;
}

void Connection::receive_in_parts(RangeCursor targets) {
  while (targets.left() > 0) {
    const wire::RemoteRange part = part_of_staging(std::min(kPartBytes, targets.left()));
    wire::send(socket_, wire::Part{part});
    wire::receive<wire::Done>(socket_);
    Copier copier;
    const std::byte* from = staging_->bytes().data();
    for (const Bytes target : targets.take(part.length)) {
      copier.copy(target.data(), std::exchange(from, from + target.size()), target.size(), true);
    }
  }
}

// Returns the last part, which goes with the FILL.
wire::RemoteRange Connection::send_in_parts(RangeCursor sources) {
  for (;;) {
    const wire::RemoteRange part = part_of_staging(std::min(kPutPartBytes, sources.left()));
    Copier::gather(staging_->bytes().data(), sources.take(part.length));
    if (sources.left() == 0) return part;
    wire::send(socket_, wire::Part{part});
    // The node's copy of a part takes about as long as falling asleep and waking again.
    if (transport_ == Transport::kShm) socket_.spin_for_input(Socket::kForReply);
    wire::receive<wire::Done>(socket_);
  }
}

wire::Blocks Connection::get(wire::Get request, const Layout& layout, size_t first) {
  require_reach(layout, transport_ == Transport::kRdma);
  const size_t count = request.keys.size();
  // Memory that the node reaches gets one copy in any case. The node makes that copy, which takes
  // one round trip where a lease takes two, and needs no page tables in this process.
  if (arena_slot_ && !reaches(address_of(layout.start(first))) && mapped_arena() != nullptr) {
    return lease(std::move(request), [&](wire::Blocks& reply, std::span<const Bytes> payload) {
      Copier::scatter(payload, layout.ranges(first, reply.sizes));
    });
  }
  const bool in_parts = goes_in_parts(layout, first, count * request.span.length);
  if (transport_ != Transport::kTcp && !in_parts) {
    return get_by_plan(std::move(request), layout, first);
  }
  if (in_parts) {
    send(wire::encode(
        wire::Open{request.space, request.timeout_ms, std::move(request.keys), request.span}));
  } else {
    send(wire::encode(request));
  }
  auto reply = receive_blocks<wire::Blocks>(count, request.span, request.span_of);
  const std::vector<Bytes> targets = layout.ranges(first, reply.sizes);
  in_parts ? receive_in_parts(RangeCursor(targets)) : socket_.receive(targets);
  return reply;
}

const MappedArena* Connection::mapped_arena() {
  if (arena_slot_ && !arena_) arena_ = arena_slot_->find();
  if (!arena_slot_ || arena_) return arena_.get();
  const auto place = ask<wire::Arena>(wire::Map{});
  try {
    arena_ = arena_slot_->map(socket_.take_descriptor(), place);
  } catch (const std::runtime_error& error) {
    arena_slot_.reset();
    stats_.journal.write(Journal::kWarning, std::string("cannot map the node's arena (") +
                                                error.what() + "); gets take a second copy");
  }
  return arena_.get();
}

// The node does not write to the caller's memory, so a failure leaves nothing to revoke.
wire::Blocks Connection::lease(wire::Get request, const Consume& consume) {
  const size_t count = request.keys.size();
  send(wire::encode(wire::Lease{std::move(request.space), request.timeout_ms,
                                std::move(request.keys), request.span, request.span_of}));
  socket_.spin_for_input(Socket::kForReply);  // The answer moves no payload, so it comes at once.
  auto leased = receive_blocks<wire::Leased>(count, request.span, request.span_of);
  const size_t total = std::accumulate(leased.sizes.begin(), leased.sizes.end(), size_t{0});
  wire::Blocks reply{std::move(leased.statuses), std::move(leased.sizes)};
  if (leased.extents.empty()) {
    std::vector<std::byte> received(total);
    const std::array payload{Bytes(received)};
    receive_in_parts(RangeCursor(payload));
    consume(reply, payload);
    return reply;
  }
  consume(reply, arena_->ranges(leased.extents, total));
  // Without this answer the blocks may have been replaced during the copy, so they are misses.
  ask<wire::Done>(wire::Release{});
  stats_.mapped_bytes += total;
  return reply;
}

size_t Connection::scratch_bytes(const wire::Get& request) {
  const uint32_t longest = wire::reply_bytes(request.span, request.span_of);
  return request.keys.size() * round_up(longest, kScratchAlignment);
}

wire::Blocks Connection::receive(wire::Get request, const std::shared_ptr<Region>& scratch,
                                 const Consume& consume) {
  const size_t count = request.keys.size();
  const size_t stride = scratch_bytes(request) / count;
  if (transport_ != Transport::kTcp) {
    const wire::RemoteRange start = expose_scratch(scratch);
    const uint32_t longest = wire::reply_bytes(request.span, request.span_of);
    for (size_t i = 0; i < count; ++i) {
      request.ranges.push_back({start.handle, longest, start.address + i * stride});
    }
  }
  send(wire::encode(request));
  auto reply = receive_blocks<wire::Blocks>(count, request.span, request.span_of);
  const auto payload = Layout::strided(scratch->bytes().data(), stride).ranges(0, reply.sizes);
  if (transport_ == Transport::kTcp) socket_.receive(payload);
  stats_.staged_bytes += RangeCursor(payload).left();
  consume(reply, payload);
  return reply;
}

wire::Blocks Connection::get(const wire::Get& request, const Consume& consume) {
  if (mapped_arena() != nullptr) return lease(request, consume);
  return receive(request, scratch(scratch_bytes(request)), consume);
}

wire::Blocks Connection::get_by_plan(wire::Get request, const Layout& layout, size_t first) {
  const size_t count = request.keys.size();
  Plan plan = new_plan(transport_ == Transport::kShm, request.flush);
  for (size_t block = 0; block < count; ++block) {
    size_t offset = 0;
    layout.for_each_range(first + block, request.span.length, [&](Bytes range) {
      plan.add(block, std::exchange(offset, offset + range.size()), range);
    });
  }
  stage(plan, layout);
  request.ranges = plan.remote_ranges();
  try {
    send(wire::encode(request));
    auto reply = receive_blocks<wire::Blocks>(count, request.span, request.span_of);
    stats_.staged_bytes += plan.copy_from_staging(reply.sizes);
    return reply;
  } catch (const std::exception& error) {
    // The node may only be frozen, and would then write to the caller's memory when it thaws.
    queue_pair_.reset();
    if (is_eviction(error)) throw;
    if (transport_ == Transport::kShm && !AddressMap::instance().revoke(plan.direct())) {
      socket_.wait_for_hang_up();  // The call returns late, but no write follows it.
    }
    throw;
  }
}

wire::PutState Connection::reserve(const wire::Put& put) {
  auto state = ask<wire::PutState>(put);
  expect_of_node(state.statuses.size() <= put.keys.size());
  return state;
}

wire::PutState Connection::fill(const wire::PutState& reserved, std::span<const uint32_t> sizes,
                                const Layout& layout, size_t first) {
  if (std::ranges::count(reserved.statuses, Status::kWanted) == 0) return reserved;
  require_reach(layout, transport_ == Transport::kRdma);
  const std::vector<Bytes> payload = layout.ranges(first, wanted_sizes(reserved, sizes));
  // Staging is never used again after a failure, so a late read of it needs no confirmation.
  wire::Fill fill;
  if (const RangeCursor sources(payload); goes_in_parts(layout, first, sources.left())) {
    fill.ranges = {send_in_parts(sources)};
  } else if (transport_ != Transport::kTcp) {
    wire::RemoteRange flush{};
    Plan plan = new_plan(false, flush);
    for (const Bytes range : payload) plan.add(0, 0, range);
    stage(plan, layout);
    stats_.staged_bytes += plan.copy_to_staging();
    fill = {!plan.direct().empty(), plan.remote_ranges()};
  }
  return finish_fill(reserved, fill, payload);
}

wire::PutState Connection::fill(const wire::PutState& reserved, std::span<const Bytes> blocks,
                                const std::shared_ptr<Region>& scratch) {
  std::vector<Bytes> payload;
  for (size_t i = 0; i < reserved.statuses.size(); ++i) {
    if (reserved.statuses[i] == Status::kWanted) payload.push_back(blocks[i]);
  }
  if (payload.empty()) return reserved;
  wire::Fill fill;
  if (transport_ != Transport::kTcp) {
    const wire::RemoteRange start = expose_scratch(scratch);
    for (const Bytes block : payload) {
      fill.ranges.push_back({start.handle, static_cast<uint32_t>(block.size()),
                             start.address + (block.data() - scratch->bytes().data())});
    }
  }
  stats_.staged_bytes += RangeCursor(payload).left();
  return finish_fill(reserved, fill, payload);
}

wire::PutState Connection::finish_fill(const wire::PutState& reserved, const wire::Fill& fill,
                                       std::span<const Bytes> payload) {
  transport_ == Transport::kTcp ? wire::send(socket_, fill, payload) : wire::send(socket_, fill);
  // The node's copy from staging takes about as long as falling asleep and waking again.
  if (transport_ == Transport::kShm && !fill.confirm) socket_.spin_for_input(Socket::kForReply);
  if (fill.confirm) {
    wire::receive<wire::Done>(socket_);
    wire::send(socket_, wire::Commit{});
    socket_.spin_for_input(Socket::kForReply);
  }
  auto stored = wire::receive<wire::PutState>(socket_);
  expect_of_node(stored.statuses.size() == reserved.statuses.size());
  return stored;
}

}  // namespace ctxmem
