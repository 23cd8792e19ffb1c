#include "telemetry/lookup_log.h"

#include <cstring>

namespace ctxmem {

uint64_t LookupLog::mark_of(const Key& key) {
  std::array<uint64_t, 2> halves{};
  std::memcpy(halves.data(), key.data(), sizeof halves);
  return halves[0] ^ fold_multiply(halves[1], kGoldenRatio);
}

void LookupLog::note_lookup(Turn turn) {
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
  if (latest_.empty()) return;
  for (const Key& key : keys) {
    const auto asked = latest_.find(mark_of(key));
    if (asked != latest_.end() && asked->second->session == 0) asked->second->session = session;
  }
}

}  // namespace ctxmem
