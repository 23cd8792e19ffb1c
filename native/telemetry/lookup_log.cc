#include "telemetry/lookup_log.h"

namespace ctxmem {
namespace {

constexpr size_t kMaxInterests = 256;

}  // namespace

void LookupLog::note_lookup(Turn turn) {
  const MutexLock lock(mutex_);
  if (const auto known = latest_.find(turn.end); known != latest_.end()) {
    Turn& earlier = *known->second;
    if (earlier.session == 0) {
      turn.late = earlier.late;
      turn.lost = earlier.lost;
      earlier = turn;
      return;
    }
    turn.session = earlier.session;
  }
  if (turns_.size() == kCapacity) {
    const auto oldest = latest_.find(turns_.front().end);
    if (oldest->second == &turns_.front()) latest_.erase(oldest);
    turns_.pop_front();
  }
  latest_[turn.end] = &turns_.emplace_back(turn);
}

void LookupLog::note_put(Keys keys, uint64_t session) {
  const MutexLock lock(mutex_);
  if (latest_.empty()) return;
  for (const Key& key : keys) {
    const auto asked = latest_.find(mark_of(key));
    if (asked != latest_.end() && asked->second->session == 0) asked->second->session = session;
  }
}

void LookupLog::note_interest(std::string_view space, const Interest& more) {
  const MutexLock lock(mutex_);
  auto known = interests_.find(space);
  if (known == interests_.end()) {
    if (interests_.size() == kMaxInterests) {
      interests_.erase(std::ranges::min_element(
          interests_, {}, [](const auto& named) { return named.second.last_ms; }));
    }
    known = interests_.emplace(space, Interest{}).first;
  }
  Interest& sum = known->second;
  sum = {sum.asked + more.asked, sum.found + more.found, more.last_ms};
}

void LookupLog::note_failed_get(uint64_t end, uint32_t late, uint32_t lost) {
  const MutexLock lock(mutex_);
  const auto found = latest_.find(end);
  if (found == latest_.end()) return;
  // A client asks again for what was late, so the counts of several gets must not be added.
  found->second->late = std::max(found->second->late, late);
  found->second->lost = std::max(found->second->lost, lost);
}

std::vector<LookupLog::Turn> LookupLog::turns(size_t most) const {
  const MutexLock lock(mutex_);
  return {turns_.end() - static_cast<ptrdiff_t>(std::min(most, turns_.size())), turns_.end()};
}

Interests LookupLog::interests() const {
  const MutexLock lock(mutex_);
  return interests_;
}

}  // namespace ctxmem
