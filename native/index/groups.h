#pragma once

#include <deque>
#include <set>

#include "base/stable_array.h"
#include "index/entry.h"
#include "index/store_lock.h"

namespace ctxmem {

using GroupId = uint32_t;

// A group's place in a listing, in which the largest comes first.
struct GroupPosition {
  uint64_t bytes = UINT64_MAX;
  GroupId id = 0;

  bool operator<(const GroupPosition& other) const {
    return std::tie(other.bytes, id) < std::tie(bytes, other.id);
  }
};

// The totals of each session's blocks in each namespace, and each tenant's groups in order of
// size. With them a listing costs what it shows, not what is stored.
class Groups {
 public:
  using BySize = std::set<GroupPosition>;

  struct Group {
    BlockTotals totals;
    LabelId label = 0;  // any of its labels, which gives its names
    TenantId tenant = 0;
    bool changed = false;
    std::optional<BySize::iterator> position;  // a group without blocks is not listed
  };

  explicit Groups(size_t max_groups) : groups_(max_groups) {}

  Group& operator[](GroupId id) { return groups_[id]; }
  GroupId create(TenantId tenant, LabelId label) WRITES_INDEX;
  void destroy(GroupId id) WRITES_INDEX;

  // Changes come in runs of one group, so a group is put in its new place only later.
  void count(GroupId id, const BlockSummary& block, int sign) WRITES_INDEX {
    groups_[id].totals.count(block, sign);
    if (std::exchange(groups_[id].changed, true)) return;
    changed_.push_back(id);
    if (changed_.size() > kMaxChanged) sort_changed();
  }

  // By tenant. It stays in order until the next WriteLock.
  const std::deque<BySize>& by_size() USES_POLICY {
    sort_changed();
    return by_size_;
  }

 private:
  static constexpr size_t kMaxChanged = 8;

  void sort_changed();
  void unlist(Group& group);

  Slab<Group> groups_;
  std::deque<BySize> by_size_;
  std::vector<GroupId> changed_;
};

}  // namespace ctxmem
