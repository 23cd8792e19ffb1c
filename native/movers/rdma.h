#pragma once

#include <atomic>

#include "movers/mover.h"
#include "movers/verbs.h"

namespace ctxmem::rdma {

struct Counters {
  std::atomic<uint64_t> requests = 0;
  std::atomic<uint64_t> doorbells = 0;
  std::atomic<uint64_t> bytes = 0;
};

// A device with the whole arena registered, in address order and for local access only.
struct Nic {
  std::shared_ptr<Device> device;
  std::vector<Registration> arena;
};

// Moves straight between the arena and the client's registered memory.
class RdmaMover final : public Mover {
 public:
  // `peer` and `counters` must outlive the mover.
  RdmaMover(std::shared_ptr<const Nic> nic, std::unique_ptr<QueuePair> queue_pair,
            const Socket& peer, Counters& counters);

  void push(std::span<const Move> moves, const wire::Segment& flush) override {
    run(plan(moves, true), flush);
  }
  void pull(std::span<const Move> moves) override { run(plan(moves, false)); }
  void probe(const wire::Segment& target, uint64_t value) override;

 private:
  struct Plan {
    std::vector<Request> requests;
    std::vector<Scatter> scatters;
    uint64_t bytes = 0;
  };

  Plan plan(std::span<const Move> moves, bool write) const;
  void run(Plan plan, const wire::Segment& flush = {});

  const std::shared_ptr<const Nic> nic_;
  const Socket& peer_;
  Counters& counters_;
  Mapping scratch_ = Mapping::prefaulted(page_size());
  Registration scratch_registration_;
  std::unique_ptr<QueuePair> queue_pair_;  // It is declared last, so that it is destroyed first.
};

}  // namespace ctxmem::rdma
