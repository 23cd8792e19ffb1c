#include "store/core.h"

#include <algorithm>

namespace ctxmem {

void StoreCore::wake_tier_readers() {
  for (const Tier tier : {Tier::kFlash, Tier::kObject, Tier::kPeer}) {
    if (faults.waiting(tier)) to_read[static_cast<size_t>(tier)].notify_one();
  }
}

void StoreCore::persist(EntryId id) {
  const Entry& entry = catalog.index[id];
  if (!dirty.enabled() || entry.dirty || catalog.has_cold_copy(entry)) return;
  if (dirty.push(id)) to_write.notify_one();
}

void StoreCore::erase_purged() {
  while (catalog.unerased_runs > 0) {
    std::vector<Catalog::PurgedRun> runs;
    std::vector<Bytes> pieces;
    {
      const WriteLock held(lock);
      auto& queue = catalog.purged_runs;
      for (; !queue.empty() && runs.size() < StoreLock::kStep; queue.pop_front()) {
        runs.push_back(queue.front());
        catalog.arena.locate(runs.back().run, runs.back().size, pieces);
      }
    }
    if (runs.empty()) return;  // another thread has the rest
    for (const Bytes piece : pieces) std::ranges::fill(piece, std::byte{0});
    const WriteLock held(lock);
    for (const auto& [run, size, record] : runs) {
      if (catalog.records) catalog.records->erase_purged(record);
      catalog.arena.free(run, size);
    }
    catalog.unerased_runs -= runs.size();
    changed.notify_all();
  }
}

}  // namespace ctxmem
