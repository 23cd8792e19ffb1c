#include "movers/rdma.h"

#include <algorithm>

#include "base/check.h"

namespace ctxmem::rdma {

RdmaMover::RdmaMover(std::shared_ptr<const Nic> nic, std::unique_ptr<QueuePair> queue_pair,
                     const Socket& peer, Counters& counters)
    : nic_(std::move(nic)),
      peer_(peer),
      counters_(counters),
      scratch_registration_(
          nic_->device->register_memory(scratch_.bytes(), Role::kInitiator, Ordering::kStrict)),
      queue_pair_(std::move(queue_pair)) {}

RdmaMover::Plan RdmaMover::plan(std::span<const Move> moves, bool write) const {
  const QueuePair::Limits limits = queue_pair_->limits();
  Plan plan;
  uint32_t length = 0;  // of the last request
  for (auto [local, rkey, address] : moves) {
    while (!local.empty()) {
      const auto region = std::ranges::partition_point(
          nic_->arena,
          [at = local.data()](const auto& r) { return r.bytes.data() + r.bytes.size() <= at; });
      check(region != nic_->arena.end() && region->bytes.data() <= local.data());
      const Request* last = plan.requests.empty() ? nullptr : &plan.requests.back();
      if (last == nullptr || last->rkey != rkey || last->address + length != address ||
          last->count == limits.scatters || length == limits.message) {
        plan.requests.push_back({write, rkey, address, plan.scatters.size(), 0});
        length = 0;
      }
      const auto in_region =
          static_cast<size_t>(region->bytes.data() + region->bytes.size() - local.data());
      const auto size = static_cast<uint32_t>(
          std::min<size_t>({local.size(), in_region, limits.message - length}));
      plan.scatters.push_back({local.data(), size, region->lkey});
      ++plan.requests.back().count;
      plan.bytes += size;
      length += size;
      address += size;
      local = local.subspan(size);
    }
  }
  return plan;
}

void RdmaMover::run(Plan plan, const wire::RemoteRange& flush) {
  if (plan.requests.empty()) return;
  // A WRITE completes when the peer's NIC has it, which may be before it is in memory, and our
  // reply takes another path. A READ behind it completes only after the WRITEs are placed, provided
  // that it reads strictly ordered memory. A client with relaxed ordering names such a byte in
  // `flush`.
  if (const Request last = plan.requests.back(); last.write) {
    const auto read = flush.length > 0 ? flush : wire::RemoteRange{last.rkey, 1, last.address};
    plan.requests.push_back({false, read.handle, read.address, plan.scatters.size(), 1});
    plan.scatters.push_back({scratch_.data() + sizeof(uint64_t), 1, scratch_registration_.lkey});
  }
  // If this throws, the queue pair dies here, before the caller's memory can be used again.
  std::unique_ptr<QueuePair> queue_pair = std::move(queue_pair_);
  // Two chains in flight keep the NIC busy while the next is posted.
  const size_t chain_length = queue_pair->limits().depth / 2;
  int in_flight = 0;
  for (std::span<const Request> left = plan.requests; !left.empty() || in_flight > 0;) {
    if (left.empty() || in_flight == 2) {
      queue_pair->await(peer_);
      --in_flight;
      continue;
    }
    const auto chain = left.first(std::min(chain_length, left.size()));
    queue_pair->post(chain, plan.scatters);
    left = left.subspan(chain.size());
    ++in_flight;
    ++counters_.doorbells;
  }
  queue_pair_ = std::move(queue_pair);
  counters_.requests += plan.requests.size();
  counters_.bytes += plan.bytes;
}

void RdmaMover::probe(const wire::RemoteRange& target, uint64_t value) {
  std::memcpy(scratch_.data(), &value, sizeof value);
  run({{{true, target.handle, target.address, 0, 1}},
       {{scratch_.data(), sizeof value, scratch_registration_.lkey}}});
}

}  // namespace ctxmem::rdma
