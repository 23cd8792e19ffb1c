#pragma once

#include "client/call.h"
#include "client/prefix_copier.h"

namespace ctxmem {

// Copies blocks, with their ancestors, from one node to the others, to drain it or to repair
// replicas. That node must be the client's first. A key is ok if another node has it afterwards. It
// takes at most wire::kMaxTransferKeys keys.
class MigrateCall final : public Call {
 public:
  enum class Goal : uint8_t {
    kCheck,  // copy nothing
    // As kComplete, but it stops after about kRepairBytes. The next such call goes on from there.
    kRepair,
    kComplete,  // copy what no other node has
    kReplace,   // copy to one more node in any case, so that a block keeps its replicas
  };

  static constexpr uint64_t kRepairBytes = 8 * kMiB;

  MigrateCall(Target target, Goal goal, Durability& durability)
      : Call(std::move(target)), goal_(goal), durability_(durability) {}

 private:
  void plan(ClusterClient& cluster) override;

  Goal goal_;
  Durability& durability_;
};

}  // namespace ctxmem
