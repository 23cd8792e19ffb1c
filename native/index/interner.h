#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "base/check.h"

namespace ctxmem {

// Gives each distinct value a small number for as long as something holds it, so that index
// entries stay small and the table never outgrows the index. Not thread-safe.
template <typename T>
class Interner {
 public:
  // An owning reference in 4 bytes; only its Interner can release it.
  using Id = uint32_t;

  // Keeps a value while a batch is being worked on.
  class Hold {
   public:
    Hold(Interner& table, const T& value, uint64_t* account, uint64_t cost)
        : table_(table), id_(table.acquire(value, account, cost)) {}
    Hold(const Hold&) = delete;
    Hold& operator=(const Hold&) = delete;
    ~Hold() { table_.release(id_); }
    Id id() const { return id_; }

   private:
    Interner& table_;
    Id id_;
  };

  template <typename Comparable>
  std::optional<Id> find(const Comparable& value) const {
    const auto found = ids_.find(value);
    return found == ids_.end() ? std::nullopt : std::optional(found->second);
  }

  // A value that is new adds `cost` to `account` for as long as it stays.
  Id acquire(const T& value, uint64_t* account, uint64_t cost) {
    if (const auto known = find(value)) return share(*known);
    if (unused_.empty()) {
      unused_.push_back(static_cast<Id>(slots_.size()));
      slots_.emplace_back();
    }
    const Id id = unused_.back();
    unused_.pop_back();
    slots_[id] = {ids_.emplace(value, id).first, account, static_cast<uint32_t>(cost), 1};
    *account += cost;
    total_cost_ += cost;
    return id;
  }

  Id share(Id id) {
    ++slots_[id].holders;
    return id;
  }

  void release(Id id) {
    check(slots_[id].holders > 0);
    if (--slots_[id].holders > 0) return;
    *slots_[id].account -= slots_[id].cost;
    total_cost_ -= slots_[id].cost;
    ids_.erase(slots_[id].value);
    unused_.push_back(id);
  }

  const T& operator[](Id id) const { return slots_[id].value->first; }
  const auto& all() const { return ids_; }
  uint64_t total_cost() const { return total_cost_; }

 private:
  using Ids = std::map<T, Id, std::less<>>;
  struct Slot {
    typename Ids::iterator value;
    uint64_t* account = nullptr;
    uint32_t cost = 0;
    uint32_t holders = 0;
  };

  Ids ids_;
  std::vector<Slot> slots_;
  std::vector<Id> unused_;
  uint64_t total_cost_ = 0;
};

}  // namespace ctxmem
