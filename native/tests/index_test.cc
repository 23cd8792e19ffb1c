#include "index/index.h"

#include <gtest/gtest.h>

#include <set>

#include "tests/support.h"

namespace ctxmem {
namespace {

TEST(Index, AgreesWithAMapWhileItGrowsAndChurns) {
  constexpr uint64_t kKeys = 20'000;
  Index index(2 * kKeys);
  uint64_t cost = 0;
  const Names::Hold a = index.names.hold(0, "a", {}, cost);
  const Names::Hold b = index.names.hold(0, "b", {}, cost);
  const std::array spaces{a.space(), b.space()};
  const std::array labels{a.label(), b.label()};
  std::array<std::vector<EntryId>, 2> model{std::vector(kKeys, kNoEntry),
                                            std::vector(kKeys, kNoEntry)};
  size_t size = 0;
  size_t largest = 0;
  Random random(2);
  for (int step = 0; step < 150'000; ++step) {
    const size_t which = random.below(2);
    const uint64_t number = random.below(kKeys);
    EntryId& id = model[which][number];
    ASSERT_EQ(index.find(spaces[which], key_of(number)), id);
    if (id == kNoEntry) {
      id = index.create(key_of(number), labels[which]);
      largest = std::max(largest, ++size);
    } else {
      index.destroy(std::exchange(id, kNoEntry));
      --size;
    }
  }
  EXPECT_EQ(index.size(), size);
  EXPECT_EQ(index.end(), largest + 1) << "ids are used again";

  std::vector<Key> keys;
  for (uint64_t number = 0; number < kKeys; ++number) keys.push_back(key_of(number));
  for (const size_t which : {0, 1}) {
    std::vector<EntryId> found;
    while (found.size() < kKeys) {
      std::ranges::copy(index.find_group(spaces[which], Keys(keys).subspan(found.size())),
                        std::back_inserter(found));
    }
    EXPECT_EQ(found, model[which]);
  }
}

// Gives entries cold copies and takes them away in any order, so that runs grow, split and end.
class ColdRunModel {
 public:
  explicit ColdRunModel(uint64_t seed) : random_(seed) {}

  void step() {
    if (blocks_.size() < 300 && random_.one_in(2)) return add();
    if (blocks_.empty()) return;
    // Neighbours often change together, as they do when a segment is reclaimed.
    const auto next = blocks_.upper_bound(random_.one_in(2) ? changed_ : random_.below(kMost));
    auto& [id, block] = next != blocks_.end() ? *next : *blocks_.begin();
    changed_ = id;
    if (random_.one_in(3)) {
      index_.expand(id);
    } else if (block.copy) {
      clear_copy(id);
      if (random_.one_in(2)) set_copy(id);
    } else if (index_.has_children(index_[id])) {
      set_copy(id);
    } else {
      if (block.parent != kNoEntry) index_.count_child(block.parent, Order::kCold, -1);
      index_.destroy(id);
      unvisited_.erase(changed_);
      blocks_.erase(changed_);
    }
  }

  void verify() {
    std::map<EntryId, uint32_t> children;
    std::vector<EntryId> ids;
    for (const auto& [id, block] : blocks_) {
      ++children[block.parent];
      ids.push_back(id);
    }
    for (const auto& [id, block] : blocks_) {
      const Entry& entry = index_[id];
      const ColdCopy expected = block.copy.value_or(ColdCopy{});
      const ColdCopy copy = index_.cold_copy(entry);
      ASSERT_EQ(index_.find(labels_[0].space(), key_of(block.number)), id);
      ASSERT_EQ(entry.has_location(), block.copy.has_value());
      ASSERT_TRUE(copy.location == expected.location && copy.codec == expected.codec &&
                  copy.tier == expected.tier);
      ASSERT_EQ(entry.parent(), block.parent);
      ASSERT_EQ(entry.used.ms(), kLatestMs - block.number);
      ASSERT_EQ(index_.size_of(entry), block.size);
      ASSERT_EQ(index_.label_id(entry), block.label);
      ASSERT_EQ(index_.children(entry, Order::kCold), children[id]);
    }
    std::vector<EntryId> listed = index_.of_session(0, "s");
    std::ranges::sort(listed);
    ASSERT_EQ(listed, ids);
  }

  void walk_beside_changes() {
    for (const auto& [id, block] : blocks_) {
      if (block.label == labels_[0].label()) unvisited_.insert(id);
    }
    const auto visit = [&](EntryId id) {
      unvisited_.erase(id);
      if (index_[id].has_location()) clear_copy(id);
    };
    for (Index::LabelWalk walk(index_, labels_[0].label()); walk.visit_next(visit);) {
      for (int i = 0; i < 3; ++i) step();
    }
    ASSERT_TRUE(unvisited_.empty());
  }

 private:
  static constexpr size_t kMost = 320;
  static constexpr uint64_t kLatestMs = (uint64_t{1} << 42) - 1;

  struct Block {
    uint64_t number;
    LabelId label;
    EntryId parent;
    uint32_t size;
    std::optional<ColdCopy> copy;
  };

  void add() {
    const LabelId label = labels_[random_.one_in(20) ? 1 : 0].label();
    const EntryId wanted = random_.one_in(8) ? 1 : added_;
    const EntryId parent = blocks_.contains(wanted) && !random_.one_in(4) ? wanted : kNoEntry;
    const auto size = static_cast<uint32_t>(random_.one_in(30) ? kMaxBlockBytes : 1000);
    added_ = index_.create(key_of(++keys_), label);
    blocks_[added_] = {keys_, label, parent, size, {}};
    index_.set_parent(added_, parent);
    index_.set_size(added_, size);
    if (parent != kNoEntry) index_.count_child(parent, Order::kCold, 1);
    set_copy(added_);
  }

  void set_copy(EntryId id) {
    const auto any = [&] { return static_cast<uint32_t>(random_.below(uint64_t{1} << 32)); };
    if (random_.one_in(40)) next_.location.segment = any() % kSegmentIds;
    if (random_.one_in(60)) next_.codec = static_cast<uint8_t>(any());
    if (random_.one_in(60)) next_.tier = static_cast<Tier>(any() % kTiers);
    next_.location.offset += random_.one_in(30) ? any() : next_.location.length;
    next_.location.length = random_.one_in(30) ? any() : any() % blocks_[id].size;
    index_.set_cold_copy(id, *(blocks_[id].copy = next_));
    index_.compact_if_idle(id);
    index_[id].used.record(kLatestMs - blocks_[id].number, LastUse::with_child(Order::kCold));
  }

  void clear_copy(EntryId id) {
    index_.clear_cold_copy(id);
    blocks_[id].copy.reset();
  }

  Random random_;
  Index index_{kMost};
  uint64_t cost_ = 0;
  const std::array<Names::Hold, 2> labels_{index_.names.hold(0, "a", {"s", "", 0}, cost_),
                                           index_.names.hold(0, "a", {"s", "", 1}, cost_)};
  std::map<EntryId, Block> blocks_;
  std::set<EntryId> unvisited_;
  ColdCopy next_;
  uint64_t keys_ = 0;
  EntryId added_ = kNoEntry;
  EntryId changed_ = kNoEntry;
};

TEST(Index, ColdRunsKeepEveryFieldAndEveryMember) {
  for (uint64_t seed = 0; seed < 4 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    ColdRunModel model(seed);
    for (int round = 1; round <= 100 && !HasFailure(); ++round) {
      for (int step = 0; step < 100; ++step) model.step();
      model.verify();
      if (round % 10 == 0) model.walk_beside_changes();
    }
  }
}

TEST(Index, ListsTheLabelsOfOneSaltInOrder) {
  Index index(16);
  uint64_t cost = 0;
  std::deque<Names::Hold> held;
  for (const char* session : {"3", "1", "2"}) {
    for (const char* salt : {"a", "b", "c", ""}) {
      held.emplace_back(index.names, index.names.hold(0, "n", {session, salt, 0}, cost).label());
    }
  }
  const auto sessions_of = [&](std::string_view salt) {
    std::string sessions;
    for (auto at = index.names.next_with_salt(salt, {}); at != index.names.labels().end();
         at = index.names.next_with_salt(salt, at->first)) {
      sessions += at->first.label.session + at->first.label.salt;
    }
    return sessions;
  };
  EXPECT_EQ(sessions_of("b"), "1b2b3b");
  EXPECT_EQ(sessions_of("bb"), "");
  for (int i = 0; i < 2; ++i) held.pop_back();
  EXPECT_EQ(sessions_of("c"), "1c3c");
}

TEST(Index, AnUnnamedEntryLivesBesideItsSuccessor) {
  Index index(2);
  uint64_t cost = 0;
  const Names::Hold names = index.names.hold(0, "a", {}, cost);
  const SpaceId space = names.space();
  const EntryId first = index.create(key_of(1), names.label());
  index.unname(first);
  EXPECT_EQ(index.find(space, key_of(1)), kNoEntry);
  const EntryId second = index.create(key_of(1), names.label());
  EXPECT_EQ(index.room(), 0U);
  index.destroy(first);
  EXPECT_EQ(index.find(space, key_of(1)), second);
}

TEST(Index, ForgetsNamespacesAndLabelsWithTheirLastEntry) {
  uint64_t cost = 0;
  Index index(1);
  EntryId id = kNoEntry;
  {
    const std::string space(100, 'a');
    const Names::Hold before = index.names.hold(0, space, {"before", "", 0}, cost);
    const Names::Hold after = index.names.hold(0, space, {"after", "", 0}, cost);
    id = index.create(key_of(1), before.label());
    index.relabel(id, after.label());
  }
  EXPECT_EQ(index.names.labels().size(), 1U);
  EXPECT_EQ(index.label_of(index[id]).session, "after");
  EXPECT_GT(cost, 0U);
  index.destroy(id);
  EXPECT_TRUE(index.names.spaces().empty());
  EXPECT_TRUE(index.names.labels().empty());
  EXPECT_EQ(cost, 0U);
}

}  // namespace
}  // namespace ctxmem
