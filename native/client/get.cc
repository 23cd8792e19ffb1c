#include "client/get.h"

#include "base/copy.h"
#include "client/conversion.h"
#include "client/packing.h"
#include "client/remote_cluster.h"

namespace ctxmem {
namespace {

// A node must keep this much of whole blocks in DRAM for one request that reads ahead.
constexpr size_t kReadAheadWindowBytes = 4 * kMiB;

wire::Blocks get_window(Connection& connection, wire::Get request, const Layout& layout,
                        size_t first, GpuWorker* gpu) {
  if (gpu != nullptr) return gpu->get(connection, std::move(request), layout, first);
  if (layout.packing) return get_packed(connection, std::move(request), layout, first);
  if (!layout.slices.empty()) return get_converted(connection, request, layout, first);
  return connection.get(std::move(request), layout, first);
}

}  // namespace

GetCall::GetCall(Target target, Layout layout, uint32_t offset,
                 std::shared_ptr<ReadAhead> read_ahead)
    : Transfer(std::move(target), std::move(layout)), span_{offset, target_.block_bytes} {
  if (!read_ahead) return;
  if (!read_ahead->empty()) read_ahead->forget_idle(Steady::now());
  block_end_ = whole_block_bytes(target_.space, layout_.packing.has_value());
  // The CPU cannot copy into a GPU's memory.
  if (span_.length < block_end_ && !layout_.on_gpu) read_ahead_ = std::move(read_ahead);
}

void GetCall::plan(ClusterClient& cluster) {
  peers_ = cluster.peers(target_.deadline);
  if (peers_->size() == 1) return batch_for(peers_->front().pool).add({0, sizes_.size()});
  const size_t window = blocks_per_window(cluster.parallelism());
  if (follow_location(cluster) && assign(window)) return;
  ask_every_node();
  assign(window);
}

bool GetCall::follow_location(ClusterClient& cluster) {
  const auto location =
      cluster.locations.for_get(RemoteCluster::owner_of(target_.space), target_.keys);
  if (!location) return false;
  untried_.resize(peers_->size());
  for (const auto [node, first, end] : location->holders) {
    const Peer* peer = peer_with(*peers_, node);
    if (peer == nullptr || first >= sizes_.size()) continue;
    std::vector<bool>& held = untried_[peer - peers_->data()];
    held.resize(sizes_.size());
    std::fill(held.begin() + first, held.begin() + std::min<ptrdiff_t>(end, std::ssize(held)),
              true);
  }
  located_ = untried_;
  return true;
}

// What has failed on one node is not tried there again.
void GetCall::ask_every_node() {
  const PresenceByNode tried = std::exchange(located_, {});
  untried_ = peek_all(*peers_, target_.space, target_.keys, target_.deadline);
  if (std::ranges::all_of(untried_, &std::vector<bool>::empty)) return;
  std::ranges::replace(statuses_, kPending, Status::kMissing);
  for (size_t node = 0; node < tried.size(); ++node) {
    for (size_t i = 0; i < std::min(tried[node].size(), untried_[node].size()); ++i) {
      if (tried[node][i]) untried_[node][i] = false;
    }
  }
}

void GetCall::plan_again(ClusterClient& cluster, const std::deque<NodeBatch>& ended) {
  for (size_t node = 0; node < untried_.size(); ++node) {
    const auto batch = std::ranges::find(ended, (*peers_)[node].pool, &NodeBatch::pool);
    if (batch != ended.end() && batch->stopped != Status::kOk) untried_[node].clear();
  }
  const size_t window = blocks_per_window(cluster.parallelism());
  const auto lacking = [](Status status) {
    return status != Status::kOk && status != Status::kBusy;
  };
  if (assign(window) || located_.empty() || std::ranges::none_of(statuses_, lacking)) return;
  ask_every_node();
  assign(window);
}

// Gives each block that has not arrived to a node that has it and has not been tried for it.
// Returns whether there was any.
bool GetCall::assign(size_t window) {
  static std::atomic<size_t> turn = 0;
  std::vector<size_t> holders;
  std::vector<std::pair<bool, ptrdiff_t>> preference(untried_.size());
  for (size_t node = 0; node < untried_.size(); ++node) {
    preference[node] = {!(*peers_)[node].behind, std::ranges::count(untried_[node], true)};
    if (preference[node].second > 0) holders.push_back(node);
  }
  const auto open = [&](size_t node, size_t block) {
    return block < untried_[node].size() && untried_[node][block] &&
           statuses_[block] != Status::kOk && statuses_[block] != Status::kBusy;
  };
  std::vector<size_t> best;
  bool any = false;
  for (size_t block = 0, next = turn++; !holders.empty() && block < statuses_.size();) {
    best.clear();
    for (const size_t node : holders) {
      if (!open(node, block) || (!best.empty() && preference[node] < preference[best[0]])) continue;
      if (!best.empty() && preference[best[0]] < preference[node]) best.clear();
      best.push_back(node);
    }
    if (best.empty()) {
      ++block;
      continue;
    }
    const size_t node = best[next++ % best.size()];
    NodeBatch& batch = batch_for((*peers_)[node].pool);
    const size_t first = block;
    for (; block < first + window && open(node, block); ++block) {
      untried_[node][block] = false;
      statuses_[block] = kPending;
    }
    batch.add({first, block});
    any = true;
  }
  return any;
}

void GetCall::transfer(NodeBatch& batch, Connection& connection, GpuWorker* gpu) {
  size_t window = blocks_per_window(connection.welcome().connections);
  if (gpu != nullptr) window = gpu->window(connection, span_.length, window);
  for (size_t first = 0, end = 0; going(batch);) {
    if (first == end) {
      const MutexLock lock(batch.mutex);
      if (batch.ranges.empty()) return;
      first = batch.ranges.front().first;
      end = std::min(first + window, batch.ranges.front().end);
      batch.advance(end - first);
    }
    try {
      if (read_ahead_) {
        const bool crowded = crowded_node_ != 0 && crowded_node_ == connection.welcome().boot_id;
        if (crowded) read_ahead(connection, {first, end}, span_.offset);
        if (const size_t taken = take_read_ahead(connection, {first, end}); taken > 0) {
          first += taken;
          continue;
        }
      }
      first += get_some(connection, {first, end}, gpu);
    } catch (const Refusal& refusal) {
      while (first < end && statuses_[first] != kPending) ++first;
      if (is_repeatable(refusal)) batch.put_back({first, end});
      throw;
    }
  }
}

size_t GetCall::get_some(Connection& connection, Range blocks, GpuWorker* gpu) {
  size_t count = blocks.end - blocks.first;
  if (read_ahead_ && !read_ahead_->empty()) {
    count = read_ahead_->count_lacking(source_of(connection), keys_in(blocks), span_);
    if (count == 0) return 0;
  }
  const uint32_t timeout_ms = skip_cold_ ? 0 : connection.timeout_ms();
  const wire::Blocks reply =
      get_window(connection, {target_.space, timeout_ms, keys(blocks.first, count), {}, span_},
                 layout_, blocks.first, gpu);
  std::ranges::copy(reply.statuses, &statuses_[blocks.first]);
  std::ranges::copy(reply.sizes, &sizes_[blocks.first]);
  if (std::ranges::count(reply.statuses, Status::kBusy) > 0) skip_cold_ = true;

  const uint32_t next_offset = span_.offset + span_.length;
  if (connection.crowded() && read_ahead_ && next_offset < block_end_) {
    crowded_node_ = connection.welcome().boot_id;
    const size_t end = blocks.first + reply.statuses.size();
    for (size_t at = blocks.first; at < end;) {
      const bool ok = statuses_[at] == Status::kOk;
      const size_t done = ok ? read_ahead(connection, {at, end}, next_offset) : 1;
      if (done == 0) break;
      at += done;
    }
  }
  return reply.statuses.size();
}

std::vector<uint64_t> GetCall::versions(Connection& connection, Keys keys) const {
  auto reply =
      connection.ask<wire::Versions>(wire::Validate{target_.space, {keys.begin(), keys.end()}});
  expect_of_node(reply.versions.size() == keys.size());
  return std::move(reply.versions);
}

// The versions are taken before the bytes. So if a block still has that version when its bytes are
// used, it cannot have been purged or replaced in between.
size_t GetCall::read_ahead(Connection& connection, Range blocks, uint32_t offset) {
  if (skip_cold_ || !going()) return 0;
  const ReadAhead::Source source = source_of(connection);
  const wire::Span rest{offset, block_end_ - offset};
  const size_t most = std::min(std::max<size_t>(1, kReadAheadWindowBytes / rest.length),
                               read_ahead_->room_for(rest.length));
  Keys wanted = keys_in({blocks.first, std::min(blocks.end, blocks.first + most)});
  wanted = wanted.first(read_ahead_->count_lacking(source, wanted, rest));
  if (wanted.empty()) return 0;
  const std::vector<uint64_t> known = versions(connection, wanted);
  const auto count = static_cast<size_t>(std::ranges::find(known, 0) - known.begin());
  if (count == 0)
    return static_cast<size_t>(std::ranges::find_if(known, std::identity()) - known.begin());
  const ReadAhead::Buffer buffer = read_ahead_->allocate(count, rest.length);
  if (!buffer) return 0;

  const Layout layout = Layout::strided(buffer.get(), rest.length, layout_.packing);
  size_t done = 0;
  while (done < count && !skip_cold_ && going()) {
    const wire::Blocks reply = get_window(
        connection,
        {target_.space, connection.timeout_ms(), keys(blocks.first + done, count - done), {}, rest},
        layout, done, nullptr);
    for (size_t i = 0; i < reply.statuses.size(); ++i, ++done) {
      if (reply.statuses[i] == Status::kBusy) skip_cold_ = true;
      if (reply.statuses[i] != Status::kOk) continue;
      const ConstBytes bytes(buffer.get() + done * rest.length, reply.sizes[i]);
      read_ahead_->add(source, wanted[done], {buffer, bytes, offset, known[done]}, block_end_);
    }
  }
  return done;
}

size_t GetCall::take_read_ahead(Connection& connection, Range blocks) {
  if (read_ahead_->empty()) return 0;
  const ReadAhead::Source source = source_of(connection);
  const std::vector<ReadAhead::Rest> held = read_ahead_->find(source, keys_in(blocks), span_);
  if (held.empty()) return 0;
  const Keys keys = keys_in(blocks).first(held.size());
  const std::vector<uint64_t> current = versions(connection, keys);
  size_t taken = held.size();
  for (size_t i = held.size(); i-- > 0;) {
    if (current[i] == held[i].version) continue;
    read_ahead_->forget(source, keys.subspan(i, 1));
    taken = i;
  }
  Copier copier;
  const bool streaming = taken * span_.length >= Copier::kStreamingBatch;
  for (size_t i = 0; i < taken; ++i) {
    const ConstBytes part = held[i].part(span_);
    const std::byte* from = part.data();
    layout_.for_each_range(blocks.first + i, part.size(), [&](Bytes to) {
      copier.copy(to.data(), std::exchange(from, from + to.size()), to.size(), streaming);
    });
    statuses_[blocks.first + i] = Status::kOk;
    sizes_[blocks.first + i] = static_cast<uint32_t>(part.size());
  }
  read_ahead_->note_delivered(source, keys.first(taken), span_);
  return taken;
}

}  // namespace ctxmem
