#include "client/prefix_copier.h"

namespace ctxmem {
namespace {

constexpr size_t kCopyWindowBytes = 8 * kMiB;

}  // namespace

std::vector<placement::Offer> collect_offers(std::span<const Peer> peers, const std::string& space,
                                             std::vector<Key> keys, Steady::time_point deadline) {
  const size_t count = keys.size();
  auto replies = ask_all<wire::PlacementInfo>(
      peers, wire::Place{space, std::move(keys)}, deadline,
      [&](const PlacementInfo& reply) { return reply.statuses.size() == count; });
  std::vector<placement::Offer> offers;
  offers.reserve(peers.size());
  for (size_t node = 0; node < peers.size(); ++node) {
    offers.push_back({peers[node].name_hash, peers[node].behind, std::move(replies[node])});
  }
  return offers;
}

PrefixCopier::PrefixCopier(const std::string& space, Steady::time_point deadline,
                           Durability& durability, std::function<bool()> going)
    : space_(space),
      deadline_(deadline),
      durability_(durability),
      going_(std::move(going)),
      block_bytes_(wire::Namespace::decode_with_tenant(space).block_bytes),
      window_(std::clamp<size_t>(kCopyWindowBytes / block_bytes_, 1, wire::kMaxTransferKeys)) {}

bool PrefixCopier::copy(ConnectionPool& from, ConnectionPool& to, const std::vector<Key>& keys) {
  for (uint32_t first = 0;;) {
    wire::Lineage lineage;
    wire::Peek all{space_, {}};
    const auto trace = [&](Connection& connection) {
      lineage = connection.ask<wire::Lineage>(wire::Trace{space_, keys, first});
      for (const BlockRun& block_run : lineage.block_runs) {
        expect_of_node(block_run.sizes.size() == block_run.keys.size());
        std::ranges::copy(block_run.keys, std::back_inserter(all.keys));
      }
    };
    std::vector<Status> present;
    const auto peek = [&](Connection& connection) {
      present = connection.ask<wire::Presence>(all).statuses;
      expect_of_node(present.size() == all.keys.size());
    };
    if (from.with_connection(deadline_, trace) != Status::kOk) return false;
    if (to.with_connection(deadline_, peek) != Status::kOk) return false;
    std::span<const Status> left = present;
    for (const BlockRun& block_run : lineage.block_runs) {
      if (!copy_run(from, to, block_run, left.first(block_run.keys.size()))) return false;
      left = left.subspan(block_run.keys.size());
    }
    if (present.size() < wire::Lineage::kMaxBlocks) return true;
    first += present.size();
  }
}

bool PrefixCopier::copy_run(ConnectionPool& from, ConnectionPool& to, const BlockRun& block_run,
                            std::span<const Status> present) {
  for (size_t first = 0, end = 0; first < present.size(); first = std::max(end, first + 1)) {
    for (end = first; end < std::min(present.size(), first + window_); ++end) {
      if (present[end] == Status::kOk) break;
    }
    if (end == first) continue;
    wire::Put put{space_,
                  0,
                  block_run.label,
                  block_run.chain,
                  first > 0 ? std::vector{block_run.keys[first - 1]} : block_run.parent,
                  {block_run.keys.data() + first, block_run.keys.data() + end},
                  {block_run.sizes.data() + first, block_run.sizes.data() + end}};
    if (!read(from, put.keys, put.sizes) || !write(to, std::move(put))) return false;
  }
  return true;
}

bool PrefixCopier::read(ConnectionPool& from, const std::vector<Key>& keys,
                        std::span<const uint32_t> sizes) {
  if (!buffer_) {
    buffer_ = std::make_unique_for_overwrite<std::byte[]>(window_ * block_bytes_);
    layout_ = Layout::strided(buffer_.get(), block_bytes_);
  }
  size_t done = 0;
  from.with_connection(deadline_, [&](Connection& connection) {
    while (done < keys.size() && going_()) {
      const std::vector<Key> rest(keys.data() + done, keys.data() + keys.size());
      const wire::Blocks reply = connection.get(
          {space_, connection.timeout_ms(), rest, {}, {0, block_bytes_}}, layout_, done);
      // A miss has the size 0.
      if (!std::ranges::equal(reply.sizes, sizes.subspan(done, reply.sizes.size()))) return;
      done += reply.sizes.size();
    }
  });
  return done == keys.size();
}

bool PrefixCopier::write(ConnectionPool& to, wire::Put put) {
  size_t done = 0;
  to.with_connection(deadline_, [&](Connection& connection) {
    while (!put.keys.empty() && going_()) {
      put.timeout_ms = connection.timeout_ms();
      const wire::PutState state =
          connection.fill(connection.reserve(put), put.sizes, layout_, done);
      const auto count = std::ssize(state.statuses);
      const auto stored = std::ranges::count(state.statuses, Status::kOk);
      if (stored > 0) durability_.note_put(to, connection.welcome().boot_id, state.receipt);
      if (stored < count) return;
      for (const uint32_t size : std::span(put.sizes).first(count)) {
        connection.stats().copied_bytes += size;
      }
      if (count > 0) put.parent = {put.keys[count - 1]};
      put.keys.erase(put.keys.begin(), put.keys.begin() + count);
      put.sizes.erase(put.sizes.begin(), put.sizes.begin() + count);
      done += count;
    }
  });
  return put.keys.empty();
}

}  // namespace ctxmem
