#pragma once

#include <deque>

#include "index/entry.h"

namespace ctxmem {

// One tenant's gets that read blocks a span at a time, as an engine does layer by layer.
//
// They go over the same blocks again and again. If those do not all fit in DRAM, evicting the least
// recently used takes each just before it is needed, and every layer loads every block. So once a
// partly read block has come up for eviction, DRAM counts as crowded, and the blocks that are
// loaded from then on make room for each other. The rest stay.
//
// A record on flash is sealed whole, so one layer of it cannot be read alone. The node therefore
// also tells the client when DRAM is crowded, and the client reads the remaining layers ahead.
class LayeredReads {
 public:
  // Whether the get of a block's next span may still come.
  bool is_under_way(uint64_t used_ms) const { return now_ms_ < used_ms + kLongestPauseMs; }
  bool crowded() const { return now_ms_ < crowded_until_ms_; }

  void note_get(uint64_t now_ms) {
    now_ms_ = std::max(now_ms_, now_ms);
    while (!crowded() && !loaded_.empty()) pop_loaded();
  }
  void note_crowding() { crowded_until_ms_ = now_ms_ + kLongestPauseMs; }

  // Keeps the blocks that were loaded last, up to `most_bytes`. The older ones count as settled.
  void note_loaded(EntryId id, uint32_t size, uint64_t most_bytes) {
    if (!crowded()) return;
    loaded_.push_back({id, size});
    loaded_bytes_ += size;
    while (loaded_.size() > kMostLoaded || loaded_bytes_ - size > most_bytes) pop_loaded();
  }
  // Gives kNoEntry if there is none. The id may have become another block's.
  EntryId earliest_loaded() const { return loaded_.empty() ? kNoEntry : loaded_.front().id; }
  void pop_loaded() {
    loaded_bytes_ -= loaded_.front().size;
    loaded_.pop_front();
  }

 private:
  static constexpr uint64_t kLongestPauseMs = 10'000;
  static constexpr size_t kMostLoaded = 65536;

  struct Loaded {
    EntryId id;
    uint32_t size;
  };

  uint64_t now_ms_ = 0;  // of the latest get
  uint64_t crowded_until_ms_ = 0;
  std::deque<Loaded> loaded_;
  uint64_t loaded_bytes_ = 0;
};

}  // namespace ctxmem
