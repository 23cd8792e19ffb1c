#pragma once

#include <thread>

#include "base/journal.h"
#include "movers/rdma.h"
#include "movers/rdma_ports.h"

namespace ctxmem::rdma {

// The node's NICs. A background thread registers the arena with each NIC that gets an active port
// or is reset, since that can take minutes. The list of ports does not change meanwhile.
// Thread-safe.
class Nics {
 public:
  // Throws Refusal if the host has no RDMA device, or if one that a filter names does not work.
  Nics(Bytes arena, const std::vector<PathFilter>& filters, const wire::FabricOptions& options,
       Journal& journal);
  Nics(const Nics&) = delete;
  Nics& operator=(const Nics&) = delete;
  ~Nics();

  // Connects to a client's queue pair, and fills in our end.
  std::unique_ptr<Mover> accept(const wire::RdmaConnect& theirs, const Socket& peer,
                                wire::RdmaConnect& ours);

  std::vector<wire::Port> ports() const;
  std::string describe() const;
  const Counters& counters() const { return counters_; }

 private:
  struct Working {
    std::vector<Path> paths;
    std::map<std::string, std::shared_ptr<const Nic>> nics;
  };

  std::shared_ptr<const Working> working() const;
  // Returns why each NIC that it has just tried does not work.
  std::vector<std::string> refresh();
  std::shared_ptr<const Nic> register_arena(std::shared_ptr<Device> device) const;
  void watch();

  const Bytes arena_;
  const wire::FabricOptions options_;
  Journal& journal_;
  Ports ports_;
  std::map<std::string, Steady::time_point> next_try_;  // Only refresh() uses it.
  std::atomic<size_t> turn_ = 0;
  Counters counters_;

  mutable Mutex mutex_;
  CondVar closed_;
  std::shared_ptr<const Working> working_ GUARDED_BY(mutex_) = std::make_shared<Working>();
  bool closing_ GUARDED_BY(mutex_) = false;
  std::thread watcher_;
};

}  // namespace ctxmem::rdma
