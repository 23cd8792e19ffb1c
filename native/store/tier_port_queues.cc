// The TierPort's queues: write-behind, syncs and loads.
#include "base/checksum.h"
#include "store/tier_port.h"

namespace ctxmem {
namespace {

// How long a writer waits for a batch to fill, and for demand reads to pass.
constexpr Millis kGather{20};

}  // namespace

void Batch::abandon() {
  if (!dirty_.empty()) port_.written(*this, 0, {});
  if (!loads_.ids.empty()) port_.loaded(*this, {});
}

void TierPort::enable() {
  const WriteLock lock(core_.lock);
  core_.dirty.enable();
}

void TierPort::set_writable(bool writable) {
  const PolicyLock lock(core_.lock);
  core_.dirty.set_writable(writable && !closed_);
  core_.changed.notify_all();
}

void TierPort::close() {
  {
    const PolicyLock lock(core_.lock);
    closed_ = true;
  }
  set_writable(false);
  core_.to_write.notify_all();
  core_.to_sync.notify_all();
  for (auto& readers : core_.to_read) readers.notify_all();
}

void TierPort::describe(EntryId id, Batch& batch) const {
  const Index& index = catalog_.index;
  const Entry& entry = index[id];
  if (const LabelId label = index.label_id(entry);
      std::exchange(batch.last_label_, label) != label) {
    batch.origins.push_back({index.space_of(entry), index.names.label(label)});
  }
  const ColdCopy copy = index.cold_copy(entry);
  const uint32_t size = index.size_of(entry);
  batch.rows.push_back({.key = entry.key,
                        .parent = index[entry.parent()].key,
                        .used_ms = entry.used.ms(),
                        .offset = copy.location.offset,
                        .length = copy.location.length,
                        .size = size,
                        .origin = static_cast<uint32_t>(batch.origins.size() - 1),
                        .codec = copy.codec,
                        .has_parent = static_cast<uint8_t>(entry.parent() != kNoEntry)});
  batch.segments.push_back(copy.location.segment);
  catalog_.arena.locate(index.details(entry).run, size, batch.pieces);
  batch.first_piece.push_back(batch.pieces.size());
}

std::unique_ptr<Batch> TierPort::take_dirty(size_t max_bytes, size_t max_blocks, Millis wait) {
  WriteBehind& dirty = core_.dirty;
  WriteLock lock(core_.lock);
  if (!core_.to_write.wait_for(lock, wait,
                               [&]() WRITES_INDEX { return closed_ || !dirty.empty(); }))
    return {};
  core_.to_write.wait_for(lock, std::min(kGather, wait),
                          [&]() WRITES_INDEX { return closed_ || is_write_due(); });
  return lend_dirty(max_bytes, max_blocks);
}

std::unique_ptr<Batch> TierPort::take_more_dirty(size_t max_bytes, size_t max_blocks,
                                                 uint64_t purges) {
  WriteLock lock(core_.lock);
  // The caller holds its log, which a flush needs in order to sync it.
  core_.to_write.wait_for(lock, kGather, [&]() WRITES_INDEX {
    return closed_ || is_write_due() || core_.dirty.flush_waits();
  });
  const bool goes_on = purges == purges_ && is_write_due() && core_.dirty.due_for_sync() == 0;
  return goes_on ? lend_dirty(max_bytes, max_blocks) : nullptr;
}

uint64_t TierPort::purges() {
  const PolicyLock lock(core_.lock);
  return purges_;
}

bool TierPort::is_write_due() const {
  return core_.dirty.awaited() || (core_.dirty.worthwhile() && demanded_batches_ == 0);
}

std::unique_ptr<Batch> TierPort::lend_dirty(size_t max_bytes, size_t max_blocks) {
  if (closed_) return nullptr;
  std::unique_ptr<Batch> batch(new Batch(*this));
  batch->dirty_ = core_.dirty.take(max_bytes, max_blocks);
  if (batch->dirty_.empty()) return nullptr;
  for (const auto& item : batch->dirty_) describe(item.id, *batch);
  if (!core_.dirty.empty()) core_.to_write.notify_one();
  return batch;
}

std::vector<Worth> TierPort::appraise(const Batch& batch) {
  const PolicyLock lock(core_.lock);
  std::vector<Worth> worth;
  for (const auto& item : batch.dirty_) {
    const Entry& entry = catalog_.index[item.id];
    worth.push_back(!entry.named()                        ? Worth::kDead
                    : entry.used.has(LastUse::kPromising) ? Worth::kWanted
                                                          : Worth::kLive);
  }
  return worth;
}

void TierPort::written(Batch& batch, SegmentId segment, std::span<const Row> rows) {
  const auto items = std::exchange(batch.dirty_, {});
  check(!items.empty() && rows.size() <= items.size());
  const WriteLock lock(core_.lock);
  for (size_t i = 0; i < rows.size(); ++i) {
    if (rows[i].length == 0 || !catalog_.index[items[i].id].named()) continue;
    catalog_.set_location(items[i].id, {segment, rows[i].offset, rows[i].length}, rows[i].codec);
  }
  core_.dirty.finish(items);
  core_.changed.notify_all();
  if (core_.dirty.due_for_sync() != 0) core_.to_sync.notify_one();
}

void TierPort::put_back(Batch& batch) {
  check(!batch.dirty_.empty());
  const WriteLock lock(core_.lock);
  core_.dirty.put_back(std::exchange(batch.dirty_, {}));
  core_.to_write.notify_all();
}

uint64_t TierPort::take_sync(Millis wait) {
  PolicyLock lock(core_.lock);
  core_.to_sync.wait_for(lock, wait,
                         [&]() USES_POLICY { return closed_ || core_.dirty.due_for_sync() != 0; });
  return core_.dirty.due_for_sync();
}

void TierPort::synced(uint64_t ticket) {
  const PolicyLock lock(core_.lock);
  core_.dirty.synced(ticket);
  core_.changed.notify_all();
}

void TierPort::count_loss(uint64_t blocks) {
  const PolicyLock lock(core_.lock);
  core_.dirty.count_loss(blocks);
}

uint64_t TierPort::last_ticket() {
  const PolicyLock lock(core_.lock);
  return core_.dirty.last_ticket();
}

std::unique_ptr<Batch> TierPort::take_loads(Tier tier, size_t max_bytes, size_t max_blocks) {
  WriteLock lock(core_.lock);
  LoadQueue::Taken taken;
  while (!closed_) {
    const uint64_t loading = core_.loads.bytes();
    taken = core_.loads.take(tier, max_bytes, max_blocks);
    if (taken.demanded && core_.loads.bytes() != loading) core_.changed.notify_all();
    if (!taken.ids.empty()) break;
    taken.interrupted ? lock.yield() : core_.to_read[static_cast<size_t>(tier)].wait(lock);
  }
  if (taken.ids.empty()) return nullptr;
  std::unique_ptr<Batch> batch(new Batch(*this));
  batch->loads_ = std::move(taken);
  demanded_batches_ += batch->loads_.demanded ? 1 : 0;
  for (const EntryId id : batch->loads_.ids) describe(id, *batch);
  core_.wake_tier_readers();
  return batch;
}

void TierPort::loaded(Batch& batch, std::span<const Outcome> outcomes) {
  const auto ids = std::exchange(batch.loads_.ids, {});
  check(!ids.empty());
  std::vector<uint32_t> checksums;
  if (catalog_.records) {
    for (size_t i = 0; i < outcomes.size(); ++i) {
      const size_t first = batch.first_piece[i];
      checksums.push_back(
          checksum_of(std::span(batch.pieces).subspan(first, batch.first_piece[i + 1] - first)));
    }
    catalog_.records->make_room(checksums.size());
  }
  const WriteLock lock(core_.lock);
  for (size_t i = 0; i < ids.size(); ++i) {
    const Outcome outcome = i < outcomes.size() ? outcomes[i] : Outcome::kFailed;
    const Entry& entry = catalog_.index[ids[i]];
    const Location read{batch.segments[i], batch.rows[i].offset, batch.rows[i].length};
    if (outcome != Outcome::kFilled && entry.has_location() &&
        catalog_.index.cold_copy(entry).location != read) {
      core_.loads.retry(ids[i]);  // reclaim has moved it meanwhile
      continue;
    }
    if (outcome == Outcome::kDamaged) catalog_.drop(ids[i], LookupOutcome::kCorrupt);
    if (outcome == Outcome::kFilled && entry.named() && catalog_.records) {
      catalog_.record(ids[i], checksums[i]);
    }
    core_.loads.finish(ids[i], outcome == Outcome::kFilled);
  }
  if (batch.loads_.demanded && --demanded_batches_ == 0 && !core_.dirty.empty()) {
    core_.to_write.notify_one();
  }
  core_.changed.notify_all();
  core_.wake_tier_readers();
}

}  // namespace ctxmem
