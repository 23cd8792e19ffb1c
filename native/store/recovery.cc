// What Recovery does while the node serves.
#include "store/recovery.h"

#include "base/checksum.h"
#include "dram/snapshot.h"
#include "store/store.h"

namespace ctxmem {
namespace {

// A checkpoint looks at this many entries, or at that share of the index if it is more.
constexpr EntryId kLeastSaved = 1 << 19;
constexpr EntryId kCheckpointsPerPass = 128;
constexpr Millis kAdvanceTime{20};

std::vector<EntryId> first_step_of(const std::deque<EntryId>& ids) {
  return {ids.begin(), ids.begin() + std::min(ids.size(), StoreLock::kStep)};
}

}  // namespace

void Recovery::note_tombstone(uint64_t serial) {
  const WriteLock lock(core_.lock);
  catalog_.records->raise_purge_serial(serial);
}

void Recovery::verify_keys(std::string_view space, Keys keys) {
  std::vector<EntryId> ids;
  {
    ReadLock lock(core_.lock);
    for (const Key& key : keys) {
      const EntryId id = catalog_.index.find(space, key);
      if (catalog_.records->is_unverified(id)) ids.push_back(id);
      lock.yield();
    }
  }
  for (size_t first = 0; first < ids.size(); first += StoreLock::kStep) {
    verify_entries(std::span(ids).subspan(first, std::min(StoreLock::kStep, ids.size() - first)));
  }
}

// The blocks are not pinned, so their memory may be reused while it is read. An entry never
// becomes unverified again, so one that still is afterwards has kept its memory all along.
void Recovery::verify_entries(std::span<const EntryId> ids) {
  struct Candidate {
    EntryId id;
    uint32_t checksum;
    size_t first_piece;
    size_t pieces;
    bool whole = false;
  };
  BlockRecords& records = *catalog_.records;
  std::vector<Candidate> candidates;
  std::vector<Bytes> pieces;
  {
    const ReadLock lock(core_.lock);
    for (const EntryId id : ids) {
      if (!records.is_unverified(id)) continue;
      const size_t first = pieces.size();
      catalog_.arena.locate(catalog_.index.details(id).run, catalog_.index.size_of(id), pieces);
      candidates.push_back({id, records.checksum(id), first, pieces.size() - first});
    }
  }
  if (candidates.empty()) return;
  for (Candidate& one : candidates) {
    one.whole = one.checksum == checksum_of(std::span(pieces).subspan(one.first_piece, one.pieces));
  }
  const WriteLock lock(core_.lock);
  for (const Candidate& one : candidates) {
    if (!records.is_unverified(one.id)) continue;
    one.whole ? records.mark_verified(one.id) : catalog_.discard_damaged(one.id);
  }
}

// Returns false if the queue has no room.
bool Recovery::queue_unwritten() {
  const std::vector<EntryId> ids = first_step_of(unwritten_);
  verify_entries(ids);
  const WriteLock lock(core_.lock);
  for (const EntryId id : ids) {
    if (core_.dirty.full()) return false;
    if (catalog_.index[id].named() && catalog_.index[id].resident()) core_.persist(id);
    unwritten_.pop_front();
  }
  return true;
}

Recovery::Progress Recovery::advance(bool may_write_behind) {
  const MutexLock lock(background_);
  for (const auto end = Steady::now() + kAdvanceTime; Steady::now() < end;) {
    if (may_write_behind && !unwritten_.empty() && queue_unwritten()) continue;
    if (unverified_.empty()) return unwritten_.empty() ? Progress::kDone : Progress::kWaiting;
    const std::vector<EntryId> ids = first_step_of(unverified_);
    verify_entries(ids);
    unverified_.erase(unverified_.begin(), unverified_.begin() + std::ssize(ids));
  }
  return Progress::kWorking;
}

void Recovery::checkpoint(bool all) {
  const MutexLock lock(background_);
  save_snapshot(catalog_.arena.file(), store_.policy_snapshot());
  ReadLock reading(core_.lock);
  const EntryId end = catalog_.index.end();
  const EntryId first = all ? 1 : next_to_save_;
  const EntryId last =
      all ? end : std::min(end, first + std::max(kLeastSaved, end / kCheckpointsPerPass));
  for (EntryId id = first; id < last; ++id) {
    catalog_.update_record(id);
    reading.yield();
  }
  next_to_save_ = last < end ? last : 1;
}

}  // namespace ctxmem
