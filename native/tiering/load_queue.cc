#include "tiering/load_queue.h"

namespace ctxmem {
namespace {

constexpr size_t kMaxQueuedPrefetches = size_t{1} << 20;
// Blocks that no longer need loading, in one hold of the lock.
constexpr size_t kMostSkipped = 1024;

}  // namespace

LoadQueue::Queues& LoadQueue::queues_of(EntryId id) {
  const Tier tier = catalog_.segments.at(catalog_.index.segment_of(catalog_.index[id])).tier;
  return queues_[static_cast<size_t>(tier)];
}

bool LoadQueue::has_room(EntryId id, size_t cap) const {
  return !busy() || bytes_ + catalog_.index.size_of(id) <= cap;
}

bool LoadQueue::begin(EntryId id) {
  if (!catalog_.begin_load(id)) return false;
  bytes_ += catalog_.index.size_of(id);
  return true;
}

bool LoadQueue::demand(WriteLock& lock, EntryId id) {
  const Entry& entry = catalog_.index[id];
  for (; !catalog_.index.details(entry).loading && !entry.resident() && entry.has_location();
       lock.yield()) {
    if (!has_room(id, catalog_.arena.capacity() / 4)) return false;
    if (begin(id)) {
      queues_of(id).demanded.push_back({id, 0});
      break;
    }
    if (!catalog_.was_interrupted()) return false;
  }
  return true;
}

bool LoadQueue::prefetch(EntryId id) {
  Entry& entry = catalog_.index[id];
  if (catalog_.index.details(entry).loading || entry.cold.prefetch_queued) return true;
  Account& account = catalog_.account(id);
  if (account.queued_prefetches >= account.part_of(kMaxQueuedPrefetches)) return false;
  ++account.queued_prefetches;
  entry.cold.prefetch_queued = true;
  queues_of(id).prefetches.push_back({id, catalog_.index.tenant_of(id)});
  return true;
}

bool LoadQueue::waiting(Tier tier) const {
  const Queues& queues = queues_[static_cast<size_t>(tier)];
  return !queues.demanded.empty() || !queues.prefetches.empty();
}

LoadQueue::Taken LoadQueue::take(Tier tier, size_t max_bytes, size_t max_blocks) {
  Queues& queues = queues_[static_cast<size_t>(tier)];
  Taken taken{{}, !queues.demanded.empty()};
  std::deque<Item>& queue = taken.demanded ? queues.demanded : queues.prefetches;
  size_t skipped = 0;
  for (size_t bytes = 0; !queue.empty() && bytes < max_bytes && taken.ids.size() < max_blocks;
       queue.pop_front()) {
    taken.interrupted = skipped == kMostSkipped;
    if (taken.interrupted) break;
    const auto [id, tenant] = queue.front();
    Entry& entry = catalog_.index[id];
    if (!taken.demanded) {
      const bool needed = entry.cold.prefetch_queued && entry.named() && !entry.resident() &&
                          !catalog_.index.details(entry).loading && catalog_.has_cold_copy(entry);
      if (needed && !has_room(id, catalog_.arena.capacity() / 8)) break;
      const bool begun = needed && begin(id);
      taken.interrupted = needed && !begun && catalog_.was_interrupted();
      // A load that is under way may give back the space, so the block keeps its turn.
      if (taken.interrupted || (needed && !begun && busy())) break;
      entry.cold.prefetch_queued = false;
      --catalog_.tenants[tenant].queued_prefetches;
      skipped += begun ? 0 : 1;
      if (!begun) continue;
      catalog_.index.details(entry).pins.mark_prefetched();
      ++prefetched_;
    } else if (!entry.has_location()) {
      finish(id, false);  // purged or given up while it waited
      ++skipped;
      continue;
    }
    bytes += catalog_.index.size_of(entry);
    taken.ids.push_back(id);
  }
  return taken;
}

void LoadQueue::finish(EntryId id, bool filled) {
  bytes_ -= catalog_.index.size_of(id);
  catalog_.end_load(id, filled);
}

}  // namespace ctxmem
