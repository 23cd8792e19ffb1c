#pragma once

#include <vector>

#include "index/index.h"

namespace ctxmem {

// Finds the root above an entry. It remembers where earlier searches started and ended, so that a
// long chain whose pieces arrive out of order is not walked whole for each piece.
class RootCache {
 public:
  explicit RootCache(const Index& index) : index_(index) {}

  EntryId root_of(EntryId start) WRITES_INDEX {
    if (index_[start].parent() == kNoEntry) return start;
    shortcuts_.resize(kShortcuts);
    EntryId id = start;
    while (index_[id].parent() != kNoEntry) {
      const Shortcut& known = shortcuts_[id % kShortcuts];
      id = known.from == id && known.epoch == epoch_ ? known.ancestor : index_[id].parent();
    }
    shortcuts_[start % kShortcuts] = {start, id, epoch_};
    return id;
  }

  // Must be called when an entry loses its parent.
  void forget(EntryId id, bool has_children) WRITES_INDEX {
    if (shortcuts_.empty()) return;
    if (has_children) {
      // Any shortcut may lead across it.
      if (++epoch_ == 0) shortcuts_.clear();
    } else if (Shortcut& known = shortcuts_[id % kShortcuts]; known.from == id) {
      known = {};
    }
  }

 private:
  static constexpr size_t kShortcuts = 32768;

  struct Shortcut {
    EntryId from = kNoEntry;
    EntryId ancestor = kNoEntry;
    uint32_t epoch = 0;
  };

  const Index& index_;
  std::vector<Shortcut> shortcuts_;
  uint32_t epoch_ = 0;
};

}  // namespace ctxmem
