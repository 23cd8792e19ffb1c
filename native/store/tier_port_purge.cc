// The TierPort's part of a purge: hiding blocks, and erasing them from DRAM.
#include "store/tier_port.h"

namespace ctxmem {

// Goes through the label's entries once. Those that are not dropped move to the end of the list.
uint64_t TierPort::purge_label(WriteLock& lock, LabelId label) {
  Names& names = catalog_.index.names;
  const Names::Hold hold(names, label);
  const uint64_t now = core_.clock();
  uint64_t blocks = 0;
  for (uint32_t left = names.record(label).holders; left > 0; --left) {
    const EntryId id = catalog_.index.rotate(label);
    if (id == kNoEntry) break;
    Entry& entry = catalog_.index[id];
    // A block that was dropped during a transfer has no name, but its bytes are still there.
    entry.purged = entry.resident || entry.loading;
    if (entry.stored() && !catalog_.expire_if_due(id, now)) {
      catalog_.drop(id, LookupOutcome::kPurged);
      ++blocks;
    }
    lock.step();
  }
  return blocks;
}

uint64_t TierPort::purge(const BlockFilter& filter) {
  uint64_t blocks = 0;
  for (std::optional<Names::LabelKey> key;; core_.erase_purged()) {
    WriteLock lock(core_.lock);
    const std::optional<LabelId> label = core_.next_label(lock, filter, key);
    if (!label) break;
    blocks += purge_label(lock, *label);
    lock.yield();
  }
  {
    WriteLock lock(core_.lock);
    core_.dirty.remove_dropped(lock);
    core_.session_pins.remove_dropped(lock);
    core_.changed.notify_all();
  }
  // Other threads may be zeroing some of these blocks, and the purge must not return before that.
  for (;;) {
    core_.erase_purged();
    WriteLock lock(core_.lock);
    if (catalog_.unerased_runs == 0) return blocks;
    if (catalog_.purged_runs.empty()) core_.changed.wait(lock);
  }
}

}  // namespace ctxmem
