#pragma once

#include "cache/catalog.h"

namespace ctxmem {

// A pin for the length of a scope, under the store's lock.
class ScopedPin {
 public:
  ScopedPin(Catalog& catalog, EntryId pinned) : catalog_(catalog), id_(pinned) {}
  ScopedPin(const ScopedPin&) = delete;
  ScopedPin& operator=(const ScopedPin&) = delete;
  ~ScopedPin() { reset(kNoEntry); }

  // Takes a pin of its own.
  void follow(const ScopedPin& other) {
    catalog_.pin(other.id_);
    reset(other.id_);
  }

  EntryId id() const { return id_; }
  void reset(EntryId pinned) {
    if (id_ != kNoEntry) catalog_.unpin(id_);
    id_ = pinned;
  }

 private:
  Catalog& catalog_;
  EntryId id_;
};

}  // namespace ctxmem
