#pragma once

#include "base/mutex.h"
#include "base/system.h"
#include "routing/marks.h"

namespace ctxmem {

// One node's part of the cluster's directory: which nodes hold the chain that leads to a key.
//
// Its table has a fixed size, and a lost or stale entry only costs a client a wider
// search. A full bucket loses the oldest entry of the tenant that has the most in it. Thread-safe.
class Directory {
 public:
  // The table takes memory only as it fills.
  explicit Directory(size_t entries);

  // Gives the entry of the first mark that has one. The marks at `tips` that come before it get the
  // same entry, so that a chain which grows in place needs no second request. The last mark's entry
  // is not passed on, since any number of chains may share that key.
  Holders resolve(std::string_view space, std::string_view tenant, std::span<const Mark> marks,
                  std::span<const uint16_t> tips);
  void advertise(std::string_view space, std::string_view tenant, std::span<const Mark> marks,
                 std::span<const NodeTag> nodes);

 private:
  using Nodes = std::array<NodeTag, kMaxListedNodes>;  // 0 ends the list
  struct Slot {
    uint64_t name;  // 0: free
    uint32_t tenant;
    uint32_t used;  // the shard's clock
    Nodes nodes;
  };
  using Bucket = std::array<Slot, 8>;
  struct alignas(64) Shard {
    Mutex mutex;
    uint32_t clock GUARDED_BY(mutex) = 0;
  };

  uint64_t hash_of(std::string_view text) const;
  uint64_t name_of(uint64_t space, Mark mark) const;
  std::optional<Nodes> read(uint64_t name);
  void write(uint64_t name, uint32_t tenant, const Nodes& nodes);

  // Secret, so that a tenant can neither name another's entries nor aim at their buckets.
  const std::array<uint64_t, 2> seeds_{random_u64(), random_u64()};
  const Mapping memory_;
  const std::span<Bucket> buckets_;  // Bucket i is guarded by shard i % shards_.size().
  std::array<Shard, 64> shards_;
};

}  // namespace ctxmem
