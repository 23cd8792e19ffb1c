#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>

#include "movers/rdma.h"
#include "tests/support.h"

namespace ctxmem::rdma {

// A NIC that is as late as the verbs allow: it reads and writes nothing before a chain is awaited,
// and a WRITE stays out of the client's memory until a READ of strictly ordered memory follows it.
class FakeNic final : public Device {
 public:
  FakeNic(Bytes arena, uint64_t region_bytes, QueuePair::Limits limits)
      : limits_(limits), max_region_(region_bytes) {
    for (const Bytes region : split_region(arena, region_bytes)) {
      arena_.push_back(register_memory(region, Role::kInitiator, Ordering::kStrict));
    }
  }

  std::unique_ptr<RdmaMover> connect() {
    const std::shared_ptr<Device> unowned(this, [](Device*) {});
    return std::make_unique<RdmaMover>(std::make_shared<const Nic>(Nic{unowned, arena_}),
                                       create_queue_pair({}, Role::kInitiator, {}), sockets_.near,
                                       counters);
  }

  std::optional<std::vector<Path>> paths() override { return std::vector<Path>{}; }
  uint64_t max_region() const override { return max_region_; }
  Registration register_dma_buf(Bytes /*bytes*/, int /*file*/, uint64_t /*offset*/,
                                Ordering /*ordering*/) override {
    throw Refusal(Refusal::kTransport, "no dma-buf");
  }
  Registration register_memory(Bytes bytes, Role /*role*/, Ordering ordering) override {
    regions_.push_back(bytes);
    orderings_.push_back(ordering);
    const auto key = static_cast<uint32_t>(regions_.size() - 1);
    return {bytes, key, key, nullptr};
  }
  std::unique_ptr<QueuePair> create_queue_pair(const Path& /*path*/, Role /*role*/,
                                               const wire::FabricOptions& /*options*/) override {
    return std::make_unique<Pair>(*this);
  }

  // Client memory, as the wire names it.
  wire::RemoteRange expose(Bytes bytes, Ordering ordering = Ordering::kStrict) {
    return {register_memory(bytes, Role::kTarget, ordering).rkey,
            static_cast<uint32_t>(bytes.size()), address_of(bytes.data())};
  }

  Counters counters;
  int queue_pairs = 0;
  size_t most_in_flight = 0;
  int calls_until_failure = -1;  // posts and awaits

 private:
  class Pair final : public QueuePair {
   public:
    explicit Pair(FakeNic& nic) : nic_(nic) { ++nic_.queue_pairs; }
    ~Pair() override { --nic_.queue_pairs; }

    wire::RdmaConnect endpoint() const override { return {}; }
    void connect(const wire::RdmaConnect& /*peer*/) override {}
    Limits limits() const override { return nic_.limits_; }

    void post(std::span<const Request> chain, std::span<const Scatter> scatters) override {
      maybe_fail();
      auto& posted = chains_.emplace_back();
      for (const Request& request : chain) {
        EXPECT_LE(request.count, limits().scatters);
        const auto locals = scatters.subspan(request.first, request.count);
        posted.push_back({request, {locals.begin(), locals.end()}});
      }
      in_flight_ += chain.size();
      nic_.most_in_flight = std::max(nic_.most_in_flight, in_flight_);
    }

    void await(const Socket& /*peer*/) override {
      maybe_fail();
      for (const Work& work : chains_.at(0)) execute(work);
      in_flight_ -= chains_.front().size();
      chains_.pop_front();
    }

   private:
    struct Work {
      Request request;
      std::vector<Scatter> locals;
    };

    void maybe_fail() {
      if (nic_.calls_until_failure-- == 0) throw Refusal(Refusal::kTransport, "retries exceeded");
    }

    void execute(const Work& work) {
      if (!work.request.write && nic_.orderings_.at(work.request.rkey) == Ordering::kStrict) {
        for (const auto& [to, bytes] : std::exchange(unplaced_, {})) std::ranges::copy(bytes, to);
      }
      uint64_t length = 0;
      for (const Scatter& local : work.locals) {
        std::byte* remote = pointer_at(work.request.address + length);
        nic_.require_inside(local.lkey, local.data, local.length);
        nic_.require_inside(work.request.rkey, remote, local.length);
        if (work.request.write) {
          unplaced_.emplace_back(remote, std::vector(local.data, local.data + local.length));
        } else {
          std::memcpy(local.data, remote, local.length);
        }
        length += local.length;
      }
      EXPECT_LE(length, limits().message);
    }

    FakeNic& nic_;
    std::deque<std::vector<Work>> chains_;
    std::vector<std::pair<std::byte*, std::vector<std::byte>>> unplaced_;
    size_t in_flight_ = 0;
  };

  void require_inside(uint32_t key, const std::byte* data, size_t size) const {
    const Bytes region = regions_.at(key);
    if (data < region.data() || data + size > region.data() + region.size()) {
      throw Refusal(Refusal::kTransport, "protection error");
    }
  }

  QueuePair::Limits limits_;
  uint64_t max_region_;
  std::vector<Bytes> regions_;
  std::vector<Ordering> orderings_;
  std::vector<Registration> arena_;
  SocketPair sockets_;
};

}  // namespace ctxmem::rdma
