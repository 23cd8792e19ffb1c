// The TierPort's queues: write-behind, syncs and faults.
#include "store/tier_port.h"

namespace ctxmem {
namespace {

// How long a writer waits for a batch to fill, and for demand reads to pass.
constexpr Millis kGather{20};

}  // namespace

void Batch::abandon() {
  if (!dirty_.empty()) port_.written(*this, 0, {});
  if (!faults_.ids.empty()) port_.loaded(*this, {});
}

void TierPort::enable() {
  const Lock lock(store_.mutex_);
  store_.dirty_.enable();
}

void TierPort::set_writable(bool writable) {
  const Lock lock(store_.mutex_);
  store_.dirty_.set_writable(writable && !closed_);
  store_.changed_.notify_all();
}

void TierPort::close() {
  {
    const Lock lock(store_.mutex_);
    closed_ = true;
  }
  set_writable(false);
  store_.to_write_.notify_all();
  store_.to_sync_.notify_all();
  for (auto& readers : store_.to_read_) readers.notify_all();
}

void TierPort::describe(EntryId id, Batch& batch) const {
  const Index& index = catalog_.index;
  const Entry& entry = index[id];
  const std::string& space = index.spaces[entry.space];
  const Label& label = index.labels[entry.label];
  if (batch.origins.empty() || batch.origins.back().space != space ||
      batch.origins.back().label != label) {
    batch.origins.push_back({space, label});
  }
  batch.rows.push_back({.key = entry.key,
                        .parent = index[entry.parent].key,
                        .used_ms = entry.used_ms,
                        .offset = entry.location.offset,
                        .length = entry.location.length,
                        .size = entry.size,
                        .origin = static_cast<uint32_t>(batch.origins.size() - 1),
                        .codec = entry.codec,
                        .has_parent = static_cast<uint8_t>(entry.parent != kNoEntry)});
  batch.segments.push_back(entry.location.segment);
  catalog_.arena.locate(entry.run, entry.size, batch.pieces);
  batch.first_piece.push_back(batch.pieces.size());
}

std::unique_ptr<Batch> TierPort::take_dirty(size_t max_bytes, size_t max_blocks, Millis wait) {
  WriteBehind& dirty = store_.dirty_;
  Lock lock(store_.mutex_);
  if (!store_.to_write_.wait_for(lock, wait, [&] { return closed_ || !dirty.empty(); })) return {};
  store_.to_write_.wait_for(lock, std::min(kGather, wait), [&] {
    return closed_ || dirty.awaited() || (dirty.worthwhile() && demanded_batches_ == 0);
  });
  if (closed_ || dirty.empty()) return nullptr;
  std::unique_ptr<Batch> batch(new Batch(*this));
  batch->dirty_ = dirty.take(max_bytes, max_blocks);
  for (const auto& item : batch->dirty_) describe(item.id, *batch);
  if (!dirty.empty()) store_.to_write_.notify_one();
  return batch;
}

std::vector<Worth> TierPort::appraise(const Batch& batch) {
  const Lock lock(store_.mutex_);
  std::vector<Worth> worth;
  for (const auto& item : batch.dirty_) {
    const Entry& entry = catalog_.index[item.id];
    worth.push_back(!entry.named ? Worth::kDead : entry.promising ? Worth::kWanted : Worth::kLive);
  }
  return worth;
}

void TierPort::written(Batch& batch, SegmentId segment, std::span<const Row> rows) {
  const Lock lock(store_.mutex_);
  const auto items = std::exchange(batch.dirty_, {});
  check(!items.empty() && rows.size() <= items.size());
  for (size_t i = 0; i < rows.size(); ++i) {
    if (rows[i].length > 0 && catalog_.index[items[i].id].named) {
      catalog_.set_location(items[i].id, {segment, rows[i].offset, rows[i].length}, rows[i].codec);
    }
  }
  store_.dirty_.finish(items);
  store_.changed_.notify_all();
  if (store_.dirty_.due_for_sync() != 0) store_.to_sync_.notify_one();
}

void TierPort::put_back(Batch& batch) {
  const Lock lock(store_.mutex_);
  check(!batch.dirty_.empty());
  store_.dirty_.put_back(std::exchange(batch.dirty_, {}));
  store_.to_write_.notify_all();
}

uint64_t TierPort::take_sync(Millis wait) {
  Lock lock(store_.mutex_);
  store_.to_sync_.wait_for(lock, wait,
                           [&] { return closed_ || store_.dirty_.due_for_sync() != 0; });
  return store_.dirty_.due_for_sync();
}

void TierPort::synced(uint64_t ticket) {
  const Lock lock(store_.mutex_);
  store_.dirty_.synced(ticket);
  store_.changed_.notify_all();
}

void TierPort::count_loss(uint64_t blocks) {
  const Lock lock(store_.mutex_);
  store_.dirty_.count_loss(blocks);
}

uint64_t TierPort::last_ticket() {
  const Lock lock(store_.mutex_);
  return store_.dirty_.last_ticket();
}

std::unique_ptr<Batch> TierPort::take_faults(Tier tier, size_t max_bytes, size_t max_blocks) {
  Lock lock(store_.mutex_);
  Faults::Taken taken;
  store_.to_read_[static_cast<size_t>(tier)].wait(lock, [&] {
    if (closed_) return true;
    const uint64_t loading = store_.faults_.bytes();
    taken = store_.faults_.take(tier, max_bytes, max_blocks);
    if (taken.demanded && store_.faults_.bytes() != loading) store_.changed_.notify_all();
    return !taken.ids.empty();
  });
  if (taken.ids.empty()) return nullptr;
  std::unique_ptr<Batch> batch(new Batch(*this));
  batch->faults_ = std::move(taken);
  demanded_batches_ += batch->faults_.demanded ? 1 : 0;
  for (const EntryId id : batch->faults_.ids) describe(id, *batch);
  store_.wake_readers();
  return batch;
}

void TierPort::loaded(Batch& batch, std::span<const Outcome> outcomes) {
  const Lock lock(store_.mutex_);
  const auto ids = std::exchange(batch.faults_.ids, {});
  check(!ids.empty());
  for (size_t i = 0; i < ids.size(); ++i) {
    const Outcome outcome = i < outcomes.size() ? outcomes[i] : Outcome::kFailed;
    const Entry& entry = catalog_.index[ids[i]];
    const Location read{batch.segments[i], batch.rows[i].offset, batch.rows[i].length};
    if (outcome != Outcome::kFilled && entry.cold.member && entry.location != read) {
      store_.faults_.retry(ids[i]);  // reclaim has moved it meanwhile
      continue;
    }
    if (outcome == Outcome::kDamaged) catalog_.drop(ids[i], LookupOutcome::kCorrupt);
    store_.faults_.finish(ids[i], outcome == Outcome::kFilled);
  }
  if (batch.faults_.demanded && --demanded_batches_ == 0 && !store_.dirty_.empty()) {
    store_.to_write_.notify_one();
  }
  store_.changed_.notify_all();
  store_.wake_readers();
}

}  // namespace ctxmem
