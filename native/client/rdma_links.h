#pragma once

#include "movers/rdma_ports.h"

namespace ctxmem {

// A pair of ports, with the open device of the client's.
struct Link {
  rdma::Path local;
  wire::Gid remote;
  std::shared_ptr<rdma::Device> device;
  // Whether it is among the best links that work. Connections over any other are closed.
  std::atomic<bool> preferred = false;

  std::string describe() const;
};

// Remembers which pairs of ports reach one node. Each is proven by a transfer before it is
// preferred. One that fails costs only itself, and is tried again later. Thread-safe.
class Links {
 public:
  using Pointer = std::shared_ptr<Link>;

  // Takes the pairs that exist now, best first, and keeps what is known of them.
  void update(const std::vector<rdma::PortPair>& pairs, const rdma::Ports::Snapshot& ports);

  // The preferred links in turn. If there are none, and `untried` is set, the one that is most
  // likely to work of those that have never been tried.
  Pointer next(bool untried);
  // A link that is not known to work, is no worse than the preferred ones, and is due for a try.
  Pointer due();
  std::vector<Pointer> preferred();
  // The links that are preferred, or may yet be.
  std::vector<Pointer> hopeful();

  // When a link last began to work. Older connections are not spread over it.
  Steady::time_point grown_at() const { return grown_at_; }

  // These two return whether that is news.
  bool note_working(const Pointer& link);
  bool note_failure(const Pointer& link);

 private:
  enum class State : uint8_t { kUntried, kWorking, kFailed };
  struct Entry {
    Pointer link;
    int rank = 0;
    bool nearest_address = false;
    State state = State::kUntried;
    bool has_worked = false;
    Millis pause{0};
    Steady::time_point retry_at = {};
  };

  Entry* find(const Pointer& link) REQUIRES(mutex_);
  void choose_preferred() REQUIRES(mutex_);

  std::atomic<Steady::time_point> grown_at_;
  Mutex mutex_;
  std::vector<Entry> entries_ GUARDED_BY(mutex_);
  int best_rank_ GUARDED_BY(mutex_) = INT32_MAX;  // of the links that work
  size_t turn_ GUARDED_BY(mutex_) = 0;
};

}  // namespace ctxmem
