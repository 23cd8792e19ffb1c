#include "client/gpu_worker.h"

#include "base/copy.h"
#include "client/packing.h"

namespace ctxmem {
namespace {

constexpr Millis kPauseAfterFailedProbe{60'000};
// A window of 8 MiB fits, with the headers of packed blocks.
constexpr size_t kSlotBytes = 10 * kMiB;
// A lease, a launch and a release take about 0.2 ms, and PCIe 5 takes ten times that for this.
constexpr size_t kMappedWindowBytes = 128 * kMiB;
constexpr size_t kSlotAlignment = 64;

bool contains(ConstBytes outer, ConstBytes inner) {
  return inner.data() >= outer.data() && inner.data() + inner.size() <= outer.data() + outer.size();
}

std::vector<Bytes> targets_of(const Layout& layout, size_t block, size_t size) {
  return layout.ranges(block, std::array{static_cast<uint32_t>(size)});
}

}  // namespace

std::optional<bool> GpuDirect::works(const std::shared_ptr<rdma::Device>& nic) {
  const MutexLock lock(mutex_);
  const auto known = verdicts_.find(nic);
  if (known == verdicts_.end() || Steady::now() >= known->second.until) return std::nullopt;
  return known->second.works;
}

void GpuDirect::note(const std::shared_ptr<rdma::Device>& nic, bool works) {
  const MutexLock lock(mutex_);
  std::erase_if(verdicts_, [](const auto& known) { return known.first.expired(); });
  verdicts_[nic] = {works,
                    works ? Steady::time_point::max() : Steady::now() + kPauseAfterFailedProbe};
}

// If the NIC reports an error, the call is repeated on another connection, and is then staged.
auto GpuWorker::by_gpudirect(Connection& connection, const auto& transfer) {
  try {
    return transfer();
  } catch (const Refusal& refusal) {
    if (is_path_failure(refusal)) {
      direct_->note(connection.link()->device, false);
      connection.stats().journal.write(
          Journal::kWarning,
          std::string("GPUDirect has failed, so blocks are staged: ") + refusal.what());
    }
    throw;
  }
}

// A node that was merely frozen may still write to the slot, or read it.
auto GpuWorker::through_slot(size_t size, const auto& transfer) {
  try {
    return transfer(slot(size));
  } catch (const Broken&) {
    slot_.reset();
    throw;
  }
}

const std::shared_ptr<Region>& GpuWorker::slot(size_t size) {
  if (!slot_ || slot_->region()->bytes().size() < size) {
    slot_.emplace(*driver_, std::max(kSlotBytes, round_up(size, kHugePageBytes)));
  }
  return slot_->region();
}

GpuWorker::Path GpuWorker::path(Connection& connection) {
  if (const auto& link = connection.link()) {
    const std::optional<bool> known = direct_->works(link->device);
    return (known ? *known : probe(connection)) ? Path::kDirect : Path::kStaged;
  }
  const MappedArena* arena = driver_->has_kernels() ? connection.mapped_arena() : nullptr;
  return arena != nullptr && arena->pinned_bytes > 0 ? Path::kMapped : Path::kStaged;
}

bool GpuWorker::probe(Connection& connection) {
  const std::array on_gpu{Bytes(pointer_at(probe_word_), sizeof(uint64_t))};
  const std::array on_host{slot(0)->bytes().first(sizeof(uint64_t))};
  std::ranges::fill(on_host[0], std::byte{0});
  copier_.clear();
  copier_.copy(on_host, on_gpu);
  copier_.run();
  bool works = by_gpudirect(connection, [&] { return connection.probe(probe_word_); });
  if (works) {
    copier_.copy(on_gpu, on_host);
    copier_.run();
    works = std::memcmp(on_host[0].data(), &connection.welcome().boot_id, sizeof(uint64_t)) == 0;
  }
  const Link& link = *connection.link();
  direct_->note(link.device, works);
  connection.stats().journal.write(
      works ? Journal::kInfo : Journal::kWarning,
      link.local.device +
          (works ? " reaches the GPU" : " does not reach the GPU, so blocks are staged"));
  return works;
}

size_t GpuWorker::window(Connection& connection, size_t block_bytes, size_t usual) {
  if (path(connection) != Path::kMapped) return usual;
  return std::clamp<size_t>(kMappedWindowBytes / block_bytes, 1, wire::kMaxTransferKeys);
}

bool GpuWorker::goes_direct(Connection& connection, const Layout& layout, size_t first,
                            std::span<const uint32_t> sizes) {
  return connection.link() && !layout.packing &&
         direct_->works(connection.link()->device).value_or(false) &&
         connection.reaches(layout.ranges(first, sizes));
}

void GpuWorker::await_caller() {
  if (!driver_->await_caller()) throw OutOfTime();
}

void GpuWorker::run() {
  std::ranges::copy(copier_.run(), std::back_inserter(malformed_));
  slot_used_ = 0;
}

wire::Blocks GpuWorker::get(Connection& connection, wire::Get request, const Layout& layout,
                            size_t first) {
  if (connection.link() && goes_direct(connection, layout, first,
                                       std::vector(request.keys.size(), request.span.length))) {
    await_caller();
    return by_gpudirect(connection, [&] { return connection.get(request, layout, first); });
  }
  if (!layout.packing) {
    return fetch(connection, request, [&](wire::Blocks& reply, std::span<const Bytes> payload) {
      RangeCursor blocks(payload);
      for (size_t i = 0; i < reply.sizes.size(); ++i) {
        copier_.copy(readable(blocks.take(reply.sizes[i]), false),
                     targets_of(layout, first + i, reply.sizes[i]));
      }
    });
  }
  if (!copier_.can_decode(layout, request.span)) {
    return get_decoded_by_cpu(connection, std::move(request), layout, first);
  }
  const size_t most = path(connection) == Path::kMapped ? 2 * kMappedWindowBytes : kSlotBytes;
  const PackedGet get(std::move(request), connection.welcome(), most);
  return fetch(connection, get.request(), [&](wire::Blocks& reply, std::span<const Bytes> payload) {
    get.unpack(reply, payload, [&](size_t i, const packed::Excerpt& excerpt) {
      const std::vector<Bytes> body = readable(excerpt.body(), excerpt.format().has_value());
      const std::vector<Bytes> targets = targets_of(layout, first + i, excerpt.size());
      if (excerpt.format()) return copier_.decode(i, excerpt, body.front(), targets);
      copier_.copy(body, targets);
      return true;
    });
  });
}

// `collect` adds the copies for the payload, which are then run.
wire::Blocks GpuWorker::fetch(Connection& connection, const wire::Get& request,
                              const Connection::Consume& collect) {
  const auto consume = [&](wire::Blocks& reply, std::span<const Bytes> payload) {
    copier_.clear();
    malformed_.clear();
    slot_used_ = 0;
    await_caller();
    collect(reply, payload);
    run();
    for (const size_t block : malformed_) {
      reply.statuses[block] = Status::kUnreadable;
      reply.sizes[block] = 0;
    }
  };
  if (!connection.link() && path(connection) == Path::kMapped) {
    // The wait comes first here, so that no lease is held for as long as the engine's step takes.
    await_caller();
    const MappedArena& arena = *connection.mapped_arena();
    pinned_ = arena.pages().first(arena.pinned_bytes);
    return connection.lease(request, consume);
  }
  return through_slot(Connection::scratch_bytes(request), [&](const auto& region) {
    pinned_ = region->bytes();
    return connection.receive(request, region, consume);
  });
}

// Returns the pieces, or a copy of them in the slot if the GPU cannot use them as they are. What
// has arrived in the slot is always usable.
std::vector<Bytes> GpuWorker::readable(std::vector<Bytes> pieces, bool contiguous) {
  if (copier_.full()) run();
  const auto usable = [&](Bytes piece) {
    return contains(pinned_, piece) &&
           (!contiguous || (pieces.size() == 1 && address_of(piece.data()) % 2 == 0));
  };
  if (std::ranges::all_of(pieces, usable)) return pieces;
  const size_t size = RangeCursor(pieces).left();
  if (slot_ && slot_used_ + size > slot_->region()->bytes().size()) run();
  const Bytes copy = slot(size)->bytes().subspan(slot_used_, size);
  Copier::gather(copy.data(), pieces);
  slot_used_ += round_up(size, kSlotAlignment);
  return {copy};
}

wire::Blocks GpuWorker::get_decoded_by_cpu(Connection& connection, wire::Get request,
                                           const Layout& layout, size_t first) {
  const size_t length = request.span.length;
  request.keys.resize(std::clamp<size_t>(kSlotBytes / length, 1, request.keys.size()));
  const Layout decoded = Layout::strided(slot(length)->bytes().data(), length, layout.packing);
  wire::Blocks reply = get_packed(connection, std::move(request), decoded, 0);
  await_caller();
  copier_.clear();
  copier_.copy(decoded.ranges(0, reply.sizes), layout.ranges(first, reply.sizes));
  copier_.run();
  return reply;
}

Layout GpuWorker::gather(const Layout& layout, size_t first, std::span<const uint32_t> sizes) {
  const size_t stride = round_up(std::ranges::max(sizes), kSlotAlignment);
  Layout gathered =
      Layout::strided(slot(sizes.size() * stride)->bytes().data(), stride, layout.packing);
  copier_.clear();
  copier_.copy(layout.ranges(first, sizes), gathered.ranges(0, sizes));
  copier_.run();
  return gathered;
}

wire::PutState GpuWorker::fill(Connection& connection, const wire::PutState& reserved,
                               std::span<const uint32_t> sizes, const Layout& layout,
                               size_t first) {
  if (std::ranges::count(reserved.statuses, Status::kWanted) == 0) return reserved;
  const std::vector<uint32_t> wanted = wanted_sizes(reserved, sizes);
  if (goes_direct(connection, layout, first, wanted)) {
    return by_gpudirect(connection,
                        [&] { return connection.fill(reserved, sizes, layout, first); });
  }
  const Layout gathered = gather(layout, first, wanted);
  std::vector<Bytes> blocks(wanted.size());
  for (size_t i = 0; i < wanted.size(); ++i) blocks[i] = {gathered.start(i), wanted[i]};
  return through_slot(
      0, [&](const auto& region) { return connection.fill(reserved, blocks, region); });
}

}  // namespace ctxmem
