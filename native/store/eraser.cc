#include "store/eraser.h"

#include <algorithm>

namespace ctxmem {

void Eraser::erase_some(WriteLock& lock) {
  std::vector<Catalog::PurgedRun> runs;
  std::vector<Bytes> pieces;
  auto& queue = catalog_.purged_runs;
  for (; !queue.empty() && runs.size() < StoreLock::kStep; queue.pop_front()) {
    runs.push_back(queue.front());
    catalog_.arena.locate(runs.back().run, runs.back().size, pieces);
  }
  if (runs.empty()) return lock.yield();
  lock.unlock_during([&] {
    for (const Bytes piece : pieces) std::ranges::fill(piece, std::byte{0});
  });
  for (const auto& [run, size, record] : runs) {
    if (catalog_.records) catalog_.records->erase_purged(record);
    catalog_.arena.free_zeroed(run, size);
  }
  catalog_.unerased_runs -= runs.size();
  changed_.notify_all();
}

void Eraser::erase_blocks(WriteLock& lock) {
  while (!catalog_.purged_runs.empty()) erase_some(lock);
}

bool Eraser::erase_all(WriteLock& lock, Steady::time_point deadline) {
  for (erase_blocks(lock); free_cursor_ < catalog_.arena.capacity(); erase_blocks(lock)) {
    if (Steady::now() >= deadline) return false;
    for (const Arena::Range range : catalog_.arena.take_unzeroed(free_cursor_)) {
      catalog_.purged_runs.push_back(
          {Arena::Run{range.offset}, static_cast<uint32_t>(range.size), RecordTable::kNone});
      ++catalog_.unerased_runs;
    }
    erase_some(lock);
  }
  return true;
}

}  // namespace ctxmem
