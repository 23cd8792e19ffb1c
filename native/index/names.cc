#include "index/names.h"

namespace ctxmem {
namespace {

// A name up to this long counts as a part of its entries.
constexpr size_t kFreeNameBytes = 64;

}  // namespace

Names::Names(size_t max_entries)
    : spaces_(max_entries + kHeldLabels),
      labels_(max_entries + kHeldLabels),
      groups_(max_entries + kHeldLabels) {}

void Names::charge(const Space& space, std::string_view name, int sign) {
  const uint64_t cost = name.size() - std::min(name.size(), kFreeNameBytes);
  *space.account += sign * cost;
  total_cost_ += sign * cost;
}

SpaceId Names::intern_space(TenantId tenant, std::string_view name, uint64_t& account) {
  if (const auto known = find_space(name)) return *known;
  auto& [kept, id] = *space_ids_.emplace(name, 0).first;
  id = spaces_.insert({&kept, tenant, 0, &account, {}});
  charge(spaces_[id], name, 1);
  return id;
}

std::optional<LabelId> Names::neighbour_in_group(Labels::iterator label) const {
  const auto in_group = [&](Labels::iterator other) {
    return other->first.space == label->first.space &&
           other->first.label.session == label->first.label.session;
  };
  if (label != label_ids_.begin() && in_group(std::prev(label))) return std::prev(label)->second;
  const auto next = std::next(label);
  return next != label_ids_.end() && in_group(next) ? std::optional(next->second) : std::nullopt;
}

Names::Hold Names::hold(TenantId tenant, std::string_view space_name, const Label& label,
                        uint64_t& account) {
  const SpaceId space = intern_space(tenant, space_name, account);
  const auto [key, is_new] = label_ids_.try_emplace({tenant, space, label});
  if (is_new) {
    const LabelId id = key->second = labels_.insert({});
    LabelRecord& record = labels_[id];
    record.ttl_ms = label.ttl_ms;
    record.space = space;
    record.tenant = tenant;
    record.key = key;
    record.origin_overhead = static_cast<uint32_t>(
        origin_overhead(space_name.size() + label.session.size() + label.salt.size()));
    if (!label.salt.empty()) salted_.insert(key);
    const auto neighbour = neighbour_in_group(key);
    record.group = neighbour ? labels_[*neighbour].group : groups_.create(tenant, id);
    ++spaces_[space].labels;
    charge(spaces_[space], label.session, 1);
    labels_with_ttl_ += label.ttl_ms > 0 ? 1 : 0;
  }
  return {*this, key->second};
}

void Names::release(LabelId id) {
  LabelRecord& record = labels_[id];
  check(record.holders > 0);
  if (--record.holders > 0) return;
  debug_check(record.totals.blocks == 0 && record.earliest == 0);
  if (const auto neighbour = neighbour_in_group(record.key)) {
    groups_[record.group].label = *neighbour;
  } else {
    groups_.destroy(record.group);
  }
  const SpaceId space_id = space_of(id);
  Space& space = spaces_[space_id];
  charge(space, label(id).session, -1);
  labels_with_ttl_ -= record.ttl_ms > 0 ? 1 : 0;
  if (!label(id).salt.empty()) salted_.erase(record.key);
  label_ids_.erase(record.key);
  labels_.erase(id);
  if (--space.labels > 0) return;
  charge(space, *space.name, -1);
  space_ids_.erase(space_ids_.find(*space.name));
  spaces_.erase(space_id);
}

void Names::count(LabelId id, const BlockSummary& block, int sign) {
  LabelRecord& record = labels_[id];
  record.totals.count(block, sign);
  spaces_[record.space].totals.count(block, sign);
  groups_.count(record.group, block, sign);
}

Names::Labels::const_iterator Names::next_with_salt(std::string_view salt,
                                                    const std::optional<LabelKey>& after) const {
  const auto next = salted_.upper_bound(BySalt::Position(salt, after ? &*after : nullptr));
  return next != salted_.end() && (*next)->first.label.salt == salt ? *next : label_ids_.end();
}

}  // namespace ctxmem
