#include "store/core.h"

namespace ctxmem {

void StoreCore::wake_tier_readers() {
  for (const Tier tier : {Tier::kFlash, Tier::kObject, Tier::kPeer}) {
    if (loads.waiting(tier)) to_read[static_cast<size_t>(tier)].notify_one();
  }
}

void StoreCore::persist(EntryId id) {
  const Entry& entry = catalog.index[id];
  if (!dirty.enabled() || catalog.index.details(entry).dirty || catalog.has_cold_copy(entry))
    return;
  if (dirty.push(id)) to_write.notify_one();
}

}  // namespace ctxmem
