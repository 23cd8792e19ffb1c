#pragma once

#include <map>
#include <optional>
#include <set>

#include "base/stable_array.h"
#include "index/entry.h"
#include "index/groups.h"
#include "index/store_lock.h"

namespace ctxmem {

// The namespaces and labels that entries refer to by number. A name lasts as long as something
// refers to it, so this table never outgrows the index.
//
// Each label belongs to one namespace. Labels are sorted so that those of one group, which is a
// session's blocks in a namespace, are neighbours.
class Names {
 public:
  struct Space {
    const std::string* name = nullptr;
    TenantId tenant = 0;
    uint32_t labels = 0;
    uint64_t* account = nullptr;  // the tenant's total, to which long names are charged
    BlockTotals totals;
  };

  struct LabelKey {
    TenantId tenant = 0;
    SpaceId space = 0;
    Label label;

    bool operator<(const LabelKey& other) const { return fields() < other.fields(); }
    std::tuple<TenantId, std::string_view, SpaceId, std::string_view, uint64_t> fields() const {
      return {tenant, label.session, space, label.salt, label.ttl_ms};
    }
  };
  using Labels = std::map<LabelKey, LabelId>;

  struct LabelRecord {
    // These three are as in the key, but one step nearer for readers.
    uint64_t ttl_ms = 0;
    SpaceId space = 0;
    TenantId tenant = 0;

    uint16_t walks = 0;  // under way; see Index::LabelWalk
    Labels::iterator key;
    GroupId group = 0;
    uint32_t holders = 0;
    uint32_t origin_overhead = 0;
    // The Index keeps these: the ends of the label's list, and the cold run that it started last.
    uint32_t earliest = 0;
    uint32_t latest = 0;
    uint32_t open_run = 0;
    BlockTotals totals;
  };

  // Keeps a label and its namespace while a batch is worked on. It lives under a WriteLock.
  class Hold {
   public:
    Hold(Names& names, LabelId label) WRITES_INDEX : names_(names), label_(label) {
      names_.share(label_);
    }
    Hold(const Hold&) = delete;
    Hold& operator=(const Hold&) = delete;
    ~Hold() NO_THREAD_SAFETY_ANALYSIS { names_.release(label_); }

    LabelId label() const { return label_; }
    SpaceId space() const { return names_.space_of(label_); }

   private:
    Names& names_;
    LabelId label_;
  };

  // Beside those of entries, each thread in the store may hold a label.
  static constexpr size_t kHeldLabels = 65536;
  static constexpr size_t kMostEntries = kIdMask - kHeldLabels;

  explicit Names(size_t max_entries);

  // A name that is new adds its cost to `account` for as long as it stays.
  Hold hold(TenantId tenant, std::string_view space, const Label& label,
            uint64_t& account) WRITES_INDEX;
  void share(LabelId id) WRITES_INDEX { ++labels_[id].holders; }
  void release(LabelId id) WRITES_INDEX;

  // Adds a stored block to the totals of its label, group and namespace, or takes it out.
  void count(LabelId id, const BlockSummary& block, int sign) WRITES_INDEX;

  std::optional<SpaceId> find_space(std::string_view name) const {
    const auto found = space_ids_.find(name);
    return found == space_ids_.end() ? std::nullopt : std::optional(found->second);
  }
  const Space& space(SpaceId id) const { return spaces_[id]; }
  SpaceId space_of(LabelId id) const { return labels_[id].space; }
  const Label& label(LabelId id) const { return labels_[id].key->first.label; }
  const LabelRecord& record(LabelId id) const { return labels_[id]; }
  LabelRecord& record(LabelId id) { return labels_[id]; }

  const auto& spaces() const { return space_ids_; }
  const Labels& labels() const { return label_ids_; }
  // The first label of that session, or the one that would follow it.
  Labels::const_iterator first_label(TenantId tenant, const std::string& session) const {
    return label_ids_.lower_bound({tenant, 0, {session, "", 0}});
  }
  // The first label with that salt, which is not empty, behind `after` in the order of labels().
  Labels::const_iterator next_with_salt(std::string_view salt,
                                        const std::optional<LabelKey>& after) const;
  Groups& groups() { return groups_; }

  uint64_t total_cost() const { return total_cost_; }
  bool any_expires() const { return labels_with_ttl_ > 0; }

 private:
  // Orders labels by their salt, and then as labels() does.
  struct BySalt {
    using is_transparent = void;
    // With no key, it lies before all the labels of its salt.
    struct Position {
      Position(std::string_view salt, const LabelKey* key) : salt(salt), key(key) {}
      Position(Labels::const_iterator label) : Position(label->first.label.salt, &label->first) {}
      std::string_view salt;
      const LabelKey* key;
    };
    bool operator()(Position a, Position b) const {
      if (const auto order = a.salt <=> b.salt; std::is_neq(order)) return std::is_lt(order);
      return b.key != nullptr && (a.key == nullptr || *a.key < *b.key);
    }
  };

  SpaceId intern_space(TenantId tenant, std::string_view name, uint64_t& account);
  std::optional<LabelId> neighbour_in_group(Labels::iterator label) const;
  void charge(const Space& space, std::string_view name, int sign);

  std::map<std::string, SpaceId, std::less<>> space_ids_;
  Slab<Space> spaces_;
  Labels label_ids_;
  std::set<Labels::const_iterator, BySalt> salted_;
  Slab<LabelRecord> labels_;
  Groups groups_;
  uint64_t total_cost_ = 0;
  size_t labels_with_ttl_ = 0;
};

}  // namespace ctxmem
