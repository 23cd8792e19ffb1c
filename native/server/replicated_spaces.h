#pragma once

#include <map>

#include "base/mutex.h"
#include "wire/messages.h"

namespace ctxmem {

// The namespaces whose puts have asked for two replicas since the node started. Each tenant's
// latest are kept. Thread-safe.
class ReplicatedSpaces {
 public:
  static constexpr size_t kMostPerTenant = 256;

  void note(const std::string& space) {
    const MutexLock lock(mutex_);
    Spaces& own = by_tenant_[std::string(wire::Namespace::tenant_in(space))];
    own[space] = ++puts_;
    if (own.size() > kMostPerTenant) {
      own.erase(std::ranges::min_element(own, {}, &Spaces::value_type::second));
    }
  }

  std::vector<std::string> all() const {
    std::vector<std::string> spaces;
    const MutexLock lock(mutex_);
    for (const auto& [tenant, own] : by_tenant_) {
      for (const auto& [space, last_put] : own) spaces.push_back(space);
    }
    return spaces;
  }

 private:
  using Spaces = std::map<std::string, uint64_t>;  // with the number of each one's last put

  mutable Mutex mutex_;
  std::map<std::string, Spaces> by_tenant_ GUARDED_BY(mutex_);
  uint64_t puts_ GUARDED_BY(mutex_) = 0;
};

}  // namespace ctxmem
