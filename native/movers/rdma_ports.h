#pragma once

#include <map>

#include "base/mutex.h"
#include "movers/verbs.h"

namespace ctxmem::rdma {

// This host's RDMA ports, as they come and go. It keeps each device open for as long as that works,
// since registrations belong to an open device. Thread-safe.
class Ports {
 public:
  struct Snapshot {
    std::vector<Path> paths;  // of the devices that the filters name, whether usable or not
    std::vector<Path> usable;
    std::map<std::string, std::shared_ptr<Device>> devices;
  };

  explicit Ports(std::vector<PathFilter> filters) : filters_(std::move(filters)) {}

  // Looks at the devices again if it has not for a second. Throws Refusal without a verbs library.
  std::shared_ptr<const Snapshot> current();
  // Whether a device that had failed has been closed since the last call.
  bool forget_closed_devices();

 private:
  std::shared_ptr<const Snapshot> scan() REQUIRES(mutex_);

  const std::vector<PathFilter> filters_;
  Mutex mutex_;
  std::shared_ptr<const Snapshot> snapshot_ GUARDED_BY(mutex_) = std::make_shared<Snapshot>();
  Steady::time_point stale_at_ GUARDED_BY(mutex_);
  std::vector<std::weak_ptr<Device>> failed_ GUARDED_BY(mutex_);
};

}  // namespace ctxmem::rdma
