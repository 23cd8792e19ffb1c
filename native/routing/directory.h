#pragma once

#include "base/mutex.h"
#include "base/system.h"
#include "routing/marks.h"

namespace ctxmem {

// One node's part of the pool's directory: which nodes hold the chain that leads to a key.
//
// It holds only hints, in a table of fixed size, so a lost or stale one costs a client a wider
// search. A full bucket loses the oldest hint of the tenant that has the most in it. Thread-safe.
class Directory {
 public:
  // The table takes memory only as it fills.
  explicit Directory(size_t hints);

  // Gives the hint of the first mark that has one. The marks at `tips` that come before it get the
  // same hint, so that a chain which grows in place needs no second request. The last mark's hint
  // is not passed on, since any number of chains may share that key.
  Holders resolve(std::string_view space, std::string_view tenant, std::span<const Mark> marks,
                  std::span<const uint16_t> tips);
  void advertise(std::string_view space, std::string_view tenant, std::span<const Mark> marks,
                 std::span<const NodeTag> nodes);

 private:
  using Nodes = std::array<NodeTag, kMaxHintNodes>;  // 0 ends the list
  struct Slot {
    uint64_t name;  // 0: free
    uint32_t tenant;
    uint32_t used;  // the stripe's clock
    Nodes nodes;
  };
  using Bucket = std::array<Slot, 8>;
  struct alignas(64) Stripe {
    Mutex mutex;
    uint32_t clock GUARDED_BY(mutex) = 0;
  };

  uint64_t hash_of(std::string_view text) const;
  uint64_t name_of(uint64_t space, Mark mark) const;
  std::optional<Nodes> read(uint64_t name);
  void write(uint64_t name, uint32_t tenant, const Nodes& nodes);

  // Secret, so that a tenant can neither name another's hints nor aim at their buckets.
  const std::array<uint64_t, 2> seeds_{random_u64(), random_u64()};
  const Mapping memory_;
  const std::span<Bucket> buckets_;  // Bucket i is guarded by stripe i % stripes_.size().
  std::array<Stripe, 64> stripes_;
};

}  // namespace ctxmem
