#pragma once

#include <sys/types.h>

#include <atomic>
#include <map>
#include <memory>

#include "base/mutex.h"
#include "movers/mover.h"

namespace ctxmem {

// Clients' memory files, each mapped once however many connections share it. Thread-safe.
class SharedFiles {
 public:
  // Half of the kernel's default limit on a process's mappings. The tenants have equal parts.
  static constexpr size_t kMaxMappings = 32768;

  void set_tenants(size_t count) { tenants_ = std::max<size_t>(1, count); }

  // Throws Refusal unless `file` is a memfd that is sealed against shrinking, and the tenant has
  // room for it.
  std::shared_ptr<const Mapping> map(const Fd& file, const std::string& tenant);

 private:
  using Mapped = std::map<std::pair<dev_t, ino_t>, std::weak_ptr<const Mapping>>;

  std::atomic<size_t> tenants_ = 1;
  Mutex mutex_;
  std::map<std::string, Mapped> by_tenant_ GUARDED_BY(mutex_);
};

class ShmMover final : public Mover {
 public:
  ShmMover(SharedFiles& files, std::string tenant) : files_(files), tenant_(std::move(tenant)) {}

  void share(const wire::Share& share, const Fd& file);
  void unshare(uint32_t handle) { regions_.erase(handle); }

  void push(std::span<const Move> moves, const wire::RemoteRange& /*flush*/) override {
    copy(moves, true);
  }
  void pull(std::span<const Move> moves) override { copy(moves, false); }
  void probe(const wire::RemoteRange& target, uint64_t value) override;

 private:
  struct Region {
    std::shared_ptr<const Mapping> mapping;
    bool staging;  // the client reads it at once, so it should stay in the cache
  };

  void copy(std::span<const Move> moves, bool to_client) const;

  SharedFiles& files_;
  std::string tenant_;
  std::map<uint32_t, Region> regions_;
};

}  // namespace ctxmem
