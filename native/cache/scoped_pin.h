#pragma once

#include "cache/catalog.h"

namespace ctxmem {

// A pin for the length of a scope, which lies inside that of a WriteLock.
class ScopedPin {
 public:
  // Takes over a pin that the caller has made.
  ScopedPin(Catalog& catalog, EntryId pinned) : catalog_(catalog), id_(pinned) {}
  ScopedPin(const ScopedPin&) = delete;
  ScopedPin& operator=(const ScopedPin&) = delete;
  ~ScopedPin() NO_THREAD_SAFETY_ANALYSIS { reset(kNoEntry); }

  // Moves on to the other's entry, with a pin of its own.
  void follow(const ScopedPin& other) WRITES_INDEX {
    catalog_.pin(other.id_);
    reset(other.id_);
  }

  EntryId id() const { return id_; }
  void reset(EntryId pinned) WRITES_INDEX {
    if (id_ != kNoEntry) catalog_.unpin(id_);
    id_ = pinned;
  }

 private:
  Catalog& catalog_;
  EntryId id_;
};

}  // namespace ctxmem
