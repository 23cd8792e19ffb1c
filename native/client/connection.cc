#include "client/connection.h"

#include <system_error>

#include "base/copy.h"

namespace ctxmem {
namespace {

constexpr size_t kBriefBytes = 256 * kKiB;
// A part is small enough to still be in the cache for its second copy.
constexpr size_t kPartBytes = kMiB;
// A put was a tenth faster with parts of this size, which halve the round trips.
constexpr size_t kPutPartBytes = 2 * kMiB;

// The CPU would fault on a GPU's addresses. This happens only if the route changes under a call.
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

void Connection::switch_to_rdma(std::shared_ptr<rdma::Device> device, const rdma::Path& path) {
  device_ = std::move(device);
  queue_pair_ = device_->create_queue_pair(path, rdma::Role::kTarget);
  queue_pair_->connect(ask<wire::RdmaConnect>(queue_pair_->endpoint()));
  transport_ = Transport::kRdma;
}

void Connection::use_arena(std::shared_ptr<ArenaSlot> slot) {
  if (transport_ != Transport::kShm || !welcome_.offers_arena) return;
  arena_slot_ = std::move(slot);
  arena_ = arena_slot_->find();
}

void Connection::prove_path() {
  wire::Segment target = staging(sizeof(uint64_t));
  target.length = sizeof(uint64_t);
  ask<wire::Done>(wire::Probe{target});
  if (std::memcmp(staging_->bytes().data(), &welcome_.boot_id, target.length) != 0) {
    throw Refusal(Refusal::kTransport, "the node's test write did not arrive");
  }
}

std::optional<wire::Segment> Connection::expose(const std::shared_ptr<Region>& region) {
  if (transport_ == Transport::kRdma) {
    std::string refusal;
    const auto rkey = region->rkey(device_, refusal);
    if (!refusal.empty()) stats_.journal.write(Journal::kWarning, refusal);
    if (!rkey) return std::nullopt;
    return wire::Segment{*rkey, 0, address_of(region->bytes().data())};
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
  return wire::Segment{region->number(), 0, 0};
}

bool Connection::reaches(uintptr_t address) {
  const auto region = AddressMap::instance().find(address).region;
  return region && expose(region);
}

void Connection::drop_dead_regions() {
  std::erase_if(shared_, [&](const auto& entry) {
    if (!entry.second.expired()) return false;
    send(wire::encode(wire::Unshare{entry.first}));
    return true;
  });
}

wire::Segment Connection::staging(size_t size) {
  if (!staging_ || staging_->bytes().size() < size) {
    try {
      staging_ = Region::shared(std::bit_ceil(size));
    } catch (const std::system_error& error) {
      throw Refusal(Refusal::kTransport, error.what());
    }
  }
  const auto seen_at = expose(staging_);
  if (!seen_at) throw Refusal(Refusal::kTransport, "cannot register a staging buffer");
  return *seen_at;
}

void Connection::stage(Plan& plan, const Layout& layout) {
  if (plan.staging_bytes() == 0) return;
  require_reach(layout, false);
  const wire::Segment seen_at = staging(plan.staging_bytes());
  plan.stage_in(staging_->bytes(), seen_at);
}

Plan Connection::new_plan(bool whole_pages) {
  return {[this](const auto& region) { return expose(region); }, whole_pages};
}

uint32_t Connection::timeout_ms() const {
  const auto left = std::chrono::floor<Millis>(socket_.timeouts.deadline - Steady::now());
  const int64_t millis = std::min(left, socket_.timeouts.timeout).count();
  return static_cast<uint32_t>(std::clamp<int64_t>(millis * 3 / 4, 0, UINT32_MAX));
}

template <typename Reply>
Reply Connection::receive_blocks(size_t asked, wire::Span span) {
  if (asked * span.length <= kBriefBytes) socket_.spin_for_input(Socket::kForReply);
  wire::Frame frame = wire::receive_frame(socket_);
  crowded_ = frame.type == wire::Type::kCrowded;
  if (crowded_) frame = wire::receive_frame(socket_);
  auto reply = frame.as<Reply>();
  expect_of_node(reply.statuses.size() <= asked && reply.sizes.size() == reply.statuses.size());
  for (size_t i = 0; i < reply.sizes.size(); ++i) {
    // A short block may end before the span starts.
    const bool ok = reply.statuses[i] == Status::kOk;
    expect_of_node(reply.sizes[i] <= (ok ? span.length : 0) &&
                   (reply.sizes[i] > 0 || !ok || span.offset > 0));
  }
  return reply;
}

bool Connection::goes_in_parts(const Layout& layout, size_t first, size_t bytes) {
  if (transport_ == Transport::kTcp || layout.on_gpu || bytes <= kPartBytes) return false;
  return !reaches(address_of(layout.start(first)));
}

wire::Segment Connection::part_of_staging(size_t size) {
  wire::Segment part = staging(std::max(kPartBytes, size));
  part.length = static_cast<uint32_t>(size);
  stats_.staged_bytes += size;
  return part;
}

void Connection::receive_in_parts(RangeCursor targets) {
  while (targets.left() > 0) {
    const wire::Segment part = part_of_staging(std::min(kPartBytes, targets.left()));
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
wire::Segment Connection::send_in_parts(RangeCursor sources) {
  for (;;) {
    const wire::Segment part = part_of_staging(std::min(kPutPartBytes, sources.left()));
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
  if (goes_by_lease(layout, first)) return get_by_lease(std::move(request), layout, first);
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
  auto reply = receive_blocks<wire::Blocks>(count, request.span);
  const std::vector<Bytes> targets = layout.ranges(first, reply.sizes);
  in_parts ? receive_in_parts(RangeCursor(targets)) : socket_.receive(targets);
  return reply;
}

// Memory that the node reaches gets one copy in any case. The node makes that copy, which takes one
// round trip where a lease takes two, and needs no page tables in this process.
bool Connection::goes_by_lease(const Layout& layout, size_t first) {
  if (!arena_slot_ || reaches(address_of(layout.start(first)))) return false;
  if (!arena_) map_arena();
  return arena_ != nullptr;
}

void Connection::map_arena() {
  arena_ = arena_slot_->find();
  if (arena_) return;
  const auto place = ask<wire::Arena>(wire::Map{});
  try {
    arena_ = arena_slot_->map(socket_.take_descriptor(), place);
  } catch (const std::runtime_error& error) {
    arena_slot_.reset();
    stats_.journal.write(Journal::kWarning, std::string("cannot map the node's arena (") +
                                                error.what() + "); gets take a second copy");
  }
}

// Only this thread writes to the caller's memory, so a failure leaves nothing to revoke.
wire::Blocks Connection::get_by_lease(wire::Get request, const Layout& layout, size_t first) {
  const size_t count = request.keys.size();
  send(wire::encode(wire::Lease{std::move(request.space), request.timeout_ms,
                                std::move(request.keys), request.span}));
  socket_.spin_for_input(Socket::kForReply);  // The answer moves no payload, so it comes at once.
  auto reply = receive_blocks<wire::Leased>(count, request.span);
  const std::vector<Bytes> targets = layout.ranges(first, reply.sizes);
  if (reply.extents.empty()) {
    receive_in_parts(RangeCursor(targets));
  } else {
    arena_->copy(reply.extents, targets);
    // Without this answer the blocks may have been replaced during the copy, so they are misses.
    ask<wire::Done>(wire::Release{});
    stats_.mapped_bytes += RangeCursor(targets).left();
  }
  return {std::move(reply.statuses), std::move(reply.sizes)};
}

wire::Blocks Connection::get_by_plan(wire::Get request, const Layout& layout, size_t first) {
  const size_t count = request.keys.size();
  Plan plan = new_plan(transport_ == Transport::kShm);
  for (size_t block = 0; block < count; ++block) {
    size_t offset = 0;
    layout.for_each_range(first + block, request.span.length, [&](Bytes range) {
      plan.add(block, std::exchange(offset, offset + range.size()), range);
    });
  }
  stage(plan, layout);
  request.segments = plan.segments();
  try {
    send(wire::encode(request));
    auto reply = receive_blocks<wire::Blocks>(count, request.span);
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
  std::vector<uint32_t> wanted(sizes.begin(), sizes.begin() + std::ssize(reserved.statuses));
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (reserved.statuses[i] != Status::kWanted) wanted[i] = 0;
  }
  const std::vector<Bytes> payload = layout.ranges(first, wanted);
  // Staging is never used again after a failure, so a late read of it needs no confirmation.
  wire::Fill fill;
  bool answer_is_near = false;
  if (const RangeCursor sources(payload); goes_in_parts(layout, first, sources.left())) {
    fill.segments = {send_in_parts(sources)};
    answer_is_near = transport_ == Transport::kShm;
  } else if (transport_ != Transport::kTcp) {
    Plan plan = new_plan(false);
    for (const Bytes range : payload) plan.add(0, 0, range);
    stage(plan, layout);
    stats_.staged_bytes += plan.copy_to_staging();
    fill = {!plan.direct().empty(), plan.segments()};
  }
  transport_ == Transport::kTcp ? wire::send(socket_, fill, payload) : wire::send(socket_, fill);
  if (answer_is_near) socket_.spin_for_input(Socket::kForReply);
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
