// The TierPort's part of a purge: hiding blocks, and erasing them from DRAM.
#include "store/tier_port.h"

namespace ctxmem {

uint64_t TierPort::purge_label(WriteLock& lock, LabelId label) {
  Index& index = catalog_.index;
  const uint64_t now = core_.clock();
  uint64_t blocks = 0;
  const auto purge_block = [&](EntryId id) WRITES_INDEX {
    const Entry& entry = index[id];
    // A block that was dropped during a transfer has no name, but its bytes are still there.
    if (!index.details(entry).purged && (entry.resident() || index.details(entry).loading)) {
      index.expand(id).purged = true;
      ++catalog_.unerased_runs;
    }
    if (entry.stored() && !catalog_.expire_if_due(id, now)) {
      catalog_.drop(id, LookupOutcome::kPurged);
      ++blocks;
    }
  };
  for (Index::LabelWalk walk(index, label); walk.visit_next(purge_block); lock.step()) {
    // Puts cannot use the memory before it is zeroed, so that is not left for the end.
    if (catalog_.purged_runs.size() >= StoreLock::kStep) core_.eraser.erase_blocks(lock);
  }
  return blocks;
}

uint64_t TierPort::purge(const BlockFilter& filter) {
  uint64_t blocks = 0;
  WriteLock lock(core_.lock);
  ++purges_;
  std::optional<Names::LabelKey> key;
  while (const std::optional<LabelId> label = core_.next_label(lock, filter, key)) {
    blocks += purge_label(lock, *label);
    lock.yield();
  }
  core_.dirty.remove_dropped(lock);
  core_.session_pins.remove_dropped(lock);
  core_.changed.notify_all();
  core_.eraser.erase_blocks(lock);
  core_.eraser.include_free_memory();
  return blocks;
}

bool TierPort::finish_erasure(Millis timeout) {
  // Some ways to end a pin notify nobody, so this also looks again from time to time.
  constexpr Millis kPoll{100};
  const auto give_up = Steady::now() + timeout;
  WriteLock lock(core_.lock);
  while (!core_.eraser.erase_all(lock, give_up) || catalog_.unerased_runs > 0) {
    if (Steady::now() >= give_up) return false;
    core_.changed.wait_until(lock, std::min(give_up, Steady::now() + kPoll));
  }
  return true;
}

}  // namespace ctxmem
