#pragma once

#include <sys/types.h>

#include <map>
#include <memory>
#include <mutex>

#include "movers/mover.h"

namespace ctxmem {

// Clients' memory files, each mapped once however many connections share it. Thread-safe.
class SharedFiles {
 public:
  // Throws Refusal unless `file` is a memfd that is sealed against shrinking.
  std::shared_ptr<const Mapping> map(const Fd& file);

 private:
  std::mutex mutex_;
  std::map<std::pair<dev_t, ino_t>, std::weak_ptr<const Mapping>> mapped_;
};

class ShmMover final : public Mover {
 public:
  explicit ShmMover(SharedFiles& files) : files_(files) {}

  void share(const wire::Share& share, const Fd& file);
  void unshare(uint32_t handle) { regions_.erase(handle); }

  void push(std::span<const Move> moves) override { copy(moves, true); }
  void pull(std::span<const Move> moves) override { copy(moves, false); }
  void probe(const wire::Segment& target, uint64_t value) override;

 private:
  struct Region {
    std::shared_ptr<const Mapping> mapping;
    bool staging;  // the client reads it at once, so it should stay in the cache
  };

  void copy(std::span<const Move> moves, bool to_client) const;

  SharedFiles& files_;
  std::map<uint32_t, Region> regions_;
};

}  // namespace ctxmem
