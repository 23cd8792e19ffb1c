#pragma once

#include <atomic>
#include <map>

#include "movers/mover.h"
#include "movers/verbs.h"

namespace ctxmem::rdma {

struct Counters {
  std::atomic<uint64_t> requests = 0;
  std::atomic<uint64_t> doorbells = 0;
  std::atomic<uint64_t> bytes = 0;
};

// Moves straight between the arena and the client's registered memory.
class RdmaMover final : public Mover {
 public:
  // `arena` is in address order. It, `peer` and `counters` must outlive the mover.
  RdmaMover(Device& device, std::unique_ptr<QueuePair> queue_pair,
            std::span<const Registration> arena, const Socket& peer, Counters& counters);

  void push(std::span<const Move> moves) override { run(plan(moves, true)); }
  void pull(std::span<const Move> moves) override { run(plan(moves, false)); }
  void probe(const wire::Segment& target, uint64_t value) override;

 private:
  struct Plan {
    std::vector<Request> requests;
    std::vector<Scatter> scatters;
    uint64_t bytes = 0;
  };

  Plan plan(std::span<const Move> moves, bool write) const;
  void run(Plan plan);

  std::span<const Registration> arena_;
  const Socket& peer_;
  Counters& counters_;
  Mapping scratch_ = Mapping::prefaulted(page_size());
  Registration scratch_registration_;
  std::unique_ptr<QueuePair> queue_pair_;  // It is declared last, so that it is destroyed first.
};

// The node's NICs, each with the whole arena registered for local access only. Thread-safe.
class Nics {
 public:
  // Throws Refusal if there is no usable port, or if the arena cannot be registered.
  Nics(Bytes arena, std::vector<PathFilter> filters);

  // Connects to a client's queue pair, and fills in our end.
  std::unique_ptr<Mover> accept(const wire::RdmaConnect& theirs, const Socket& peer,
                                wire::RdmaConnect& ours);

  std::string describe() const;
  const Counters& counters() const { return counters_; }

 private:
  struct Nic {
    std::shared_ptr<Device> device;
    std::vector<Registration> arena;
  };

  std::vector<Path> paths() const;

  std::vector<PathFilter> filters_;
  std::map<std::string, Nic> nics_;
  std::atomic<size_t> turn_ = 0;
  Counters counters_;
};

}  // namespace ctxmem::rdma
