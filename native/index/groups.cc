#include "index/groups.h"

namespace ctxmem {

GroupId Groups::create(TenantId tenant, LabelId label) {
  if (tenant >= by_size_.size()) by_size_.resize(tenant + 1);
  return groups_.insert({{}, label, tenant, false, {}});
}

void Groups::destroy(GroupId id) {
  debug_check(groups_[id].totals.blocks == 0);
  unlist(groups_[id]);
  std::erase(changed_, id);
  groups_.erase(id);
}

void Groups::unlist(Group& group) {
  if (group.position) by_size_[group.tenant].erase(*std::exchange(group.position, {}));
}

void Groups::sort_changed() {
  for (const GroupId id : changed_) {
    Group& group = groups_[id];
    group.changed = false;
    if (group.position && (*group.position)->bytes == group.totals.bytes) continue;
    unlist(group);
    if (group.totals.blocks == 0) continue;
    group.position = by_size_[group.tenant].insert({group.totals.bytes, id}).first;
  }
  changed_.clear();
}

}  // namespace ctxmem
