#include "movers/rdma_ports.h"

#include <algorithm>

namespace ctxmem::rdma {

std::shared_ptr<const Ports::Snapshot> Ports::current() {
  constexpr Millis kFreshFor{900};
  const MutexLock lock(mutex_);
  if (Steady::now() >= stale_at_) {
    const auto earlier = std::exchange(snapshot_, scan());
    for (const auto& [name, device] : earlier->devices) {
      const auto now = snapshot_->devices.find(name);
      if (now == snapshot_->devices.end() || now->second != device) failed_.push_back(device);
    }
    stale_at_ = Steady::now() + kFreshFor;
  }
  return snapshot_;
}

std::shared_ptr<const Ports::Snapshot> Ports::scan() {
  auto next = std::make_shared<Snapshot>();
  for (const std::string& name : Device::names()) {
    if (!filters_.empty() && std::ranges::count(filters_, name, &PathFilter::device) == 0) continue;
    const auto known = snapshot_->devices.find(name);
    auto device = known != snapshot_->devices.end() ? known->second : nullptr;
    auto paths = device ? device->paths() : std::nullopt;
    try {
      if (!paths) paths = (device = Device::open(name))->paths();
    } catch (const Refusal&) {
      continue;  // It is being reset, or this process may not use it.
    }
    if (!paths) continue;
    next->devices[name] = device;
    std::ranges::copy(*paths, std::back_inserter(next->paths));
  }
  next->usable = usable_paths(next->paths, filters_);
  return next;
}

bool Ports::forget_closed_devices() {
  const MutexLock lock(mutex_);
  return std::erase_if(failed_, [](const auto& device) { return device.expired(); }) > 0;
}

}  // namespace ctxmem::rdma
