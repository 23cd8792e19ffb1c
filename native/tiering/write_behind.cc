#include "tiering/write_behind.h"

#include <algorithm>

namespace ctxmem {
namespace {

constexpr Millis kPutsWait{3'000};
constexpr Millis kFlushesWait{10'000};  // a sync or an upload is one long step
constexpr size_t kMaxWanted = 4096;

}  // namespace

void WriteBehind::set_writable(bool writable) {
  if (writable && !writable_) progress_ = Steady::now();
  writable_ = writable;
}

bool WriteBehind::moving() const {
  return bytes_ > 0 && writable_ && Steady::now() < progress_ + kPutsWait;
}

Steady::time_point WriteBehind::stalls_at() const {
  return moving() ? progress_ + kPutsWait : Steady::time_point::max();
}

bool WriteBehind::admits(uint64_t reserved) {
  const auto fits = [&] { return bytes_ == 0 || bytes_ + reserved < cap(); };
  if (fits()) return true;
  blocking_ = moving();
  if (blocking_) return false;
  for (; !fits() && !queue_.empty(); pop_front()) {
    queued_bytes_ -= catalog_.index.size_of(queue_.front().id);
    release(queue_.front().id);
  }
  return true;
}

bool WriteBehind::push(EntryId id) {
  Entry& entry = catalog_.index[id];
  debug_check(entry.resident() && !catalog_.index.details(entry).dirty);
  if (bytes_ == 0) progress_ = Steady::now();
  const bool was_worthwhile = worthwhile();
  catalog_.pin(id);
  // It may have a copy on a tier that is out of reach.
  catalog_.clear_location(id, LookupOutcome::kTierDown);
  catalog_.index.expand(id).dirty = true;
  bytes_ += Arena::footprint(catalog_.index.size_of(entry));
  queued_bytes_ += catalog_.index.size_of(entry);
  queue_.push_back({++last_ticket_, id});
  return queue_.size() == 1 || worthwhile() != was_worthwhile;
}

std::vector<WriteBehind::Item> WriteBehind::take(size_t max_bytes, size_t max_blocks) {
  std::vector<Item> taken;
  blocking_ = false;
  size_t overhead = 0;  // long names would otherwise make an extent of tiny blocks a huge one
  LabelId last = 0;
  for (size_t bytes = 0; !queue_.empty() && taken.size() < max_blocks; pop_front()) {
    const Entry& entry = catalog_.index[queue_.front().id];
    const bool same_origin = last == catalog_.index.label_id(entry);
    overhead += kRowOverhead + (same_origin ? 0 : catalog_.origin_overhead_of(entry));
    if (bytes > 0 && std::max(bytes + catalog_.index.size_of(entry), overhead) > max_bytes) break;
    last = catalog_.index.label_id(entry);
    bytes += catalog_.index.size_of(entry);
    queued_bytes_ -= catalog_.index.size_of(entry);
    taken.push_back(queue_.front());
  }
  if (!taken.empty()) taken_.insert(taken.front().ticket);
  return taken;
}

void WriteBehind::finish(std::span<const Item> taken) {
  taken_.erase(taken.front().ticket);
  for (const Item& item : taken) release(item.id);
  progress_ = Steady::now();
}

void WriteBehind::put_back(std::span<const Item> taken) {
  taken_.erase(taken.front().ticket);
  std::vector<Item> kept;
  for (const Item& item : taken) {
    if (!catalog_.index[item.id].named()) {
      release(item.id);
      continue;
    }
    queued_bytes_ += catalog_.index.size_of(item.id);
    kept.push_back(item);
  }
  // Only other batches that were put back can have earlier tickets, so this is near the front.
  const auto place = std::ranges::lower_bound(queue_, taken.back().ticket, {}, &Item::ticket);
  const auto earlier = place - queue_.begin();
  const auto end = queue_.insert(queue_.begin(), kept.begin(), kept.end()) + std::ssize(kept);
  std::ranges::inplace_merge(queue_.begin(), end, end + earlier, {}, &Item::ticket);
}

void WriteBehind::pop_front() {
  do {
    queue_.pop_front();
  } while (!queue_.empty() && queue_.front().id == kNoEntry);
}

void WriteBehind::remove_dropped(WriteLock& lock) {
  const uint64_t last = last_ticket_;
  for (uint64_t next = 0; next <= last; lock.yield()) {
    auto item = std::ranges::lower_bound(queue_, next, {}, &Item::ticket);
    if (item == queue_.end()) return;
    for (size_t i = 0; i < StoreLock::kStep && item != queue_.end(); ++i, ++item) {
      next = item->ticket + 1;
      if (item->id == kNoEntry || catalog_.index[item->id].named()) continue;
      queued_bytes_ -= catalog_.index.size_of(item->id);
      release(std::exchange(item->id, kNoEntry));
    }
    if (queue_.front().id == kNoEntry) pop_front();
  }
}

void WriteBehind::release(EntryId id) {
  Entry& entry = catalog_.index[id];
  losses_ += entry.named() && !entry.has_location() ? 1 : 0;
  bytes_ -= Arena::footprint(catalog_.index.size_of(entry));
  catalog_.index.expand(id).dirty = false;
  catalog_.unpin(id);
}

// Every ticket up to this one is written or lost.
uint64_t WriteBehind::settled() const {
  uint64_t first_open = queue_.empty() ? last_ticket_ + 1 : queue_.front().ticket;
  if (!taken_.empty()) first_open = std::min(first_open, *taken_.begin());
  return first_open - 1;
}

void WriteBehind::want_synced(uint64_t ticket) {
  ticket = std::min(ticket, last_ticket_);
  if (ticket <= *wanted_.begin()) return;
  if (bytes_ == 0 && wanted_.size() == 1) progress_ = Steady::now();
  wanted_.insert(ticket);
  if (wanted_.size() > kMaxWanted) wanted_.erase(std::next(wanted_.begin()));
}

uint64_t WriteBehind::due_for_sync() const {
  return wanted_.size() > 1 && *std::next(wanted_.begin()) <= settled() ? settled() : 0;
}

void WriteBehind::synced(uint64_t ticket) {
  wanted_.insert(ticket);
  wanted_.erase(wanted_.begin(), wanted_.find(ticket));
  progress_ = Steady::now();
}

FlushState WriteBehind::flush_state(uint64_t ticket) const {
  if (std::min(ticket, last_ticket_) <= *wanted_.begin()) return FlushState::kSynced;
  const bool alive = writable_ && Steady::now() < progress_ + kFlushesWait;
  return alive ? FlushState::kProgressing : FlushState::kFailed;
}

}  // namespace ctxmem
