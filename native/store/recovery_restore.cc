// Enters the DRAM file's surviving blocks in the index, beside what the cold tiers hold.
#include "base/radix_sort.h"
#include "dram/snapshot.h"
#include "store/recovery.h"
#include "store/store.h"

namespace ctxmem {

// No request is served yet, so it holds the lock throughout.
class Recovery::Restorer {
 public:
  using Survivor = BlockRecords::Survivor;

  Restorer(Catalog& catalog, BlockRecords::Survivors& found)
      : catalog_(catalog), found_(found), labels_(found.labels.size()) {}

  // `purged` has an element for each label. Returns the entries, least recently used first.
  std::vector<EntryId> run(const std::vector<bool>& purged, uint64_t now_ms) WRITES_INDEX {
    for (const auto& [segment, state] : catalog_.segments) {
      if (state.tier == Tier::kPeer) peer_ = segment;
    }
    const auto order = by_time_of_use();
    ids_.reserve(order.size());
    for (size_t i = 0; i < order.size(); ++i) {
      if (i + 2 * kAhead < order.size()) {
        __builtin_prefetch(order[i + 2 * kAhead].second);
        prefetch(*order[i + kAhead].second, order[i + kAhead].second->key);
      }
      Survivor& block = *order[i].second;
      block.state.used_ms = std::min(block.state.used_ms, now_ms);
      const uint64_t ttl_ms = found_.labels[block.label].ttl_ms;
      const bool expired = ttl_ms > 0 && now_ms - block.state.used_ms >= ttl_ms;
      if (expired || purged[block.label] || !pin_entry(block)) {
        catalog_.records->discard(block, purged[block.label]);
      }
    }
    for (size_t i = 0; i < ids_.size(); ++i) {
      if (const Survivor* soon = i + kAhead < ids_.size() ? pending_[ids_[i + kAhead]] : nullptr) {
        prefetch(*soon, soon->parent);
      }
      restore_with_ancestors(ids_[i]);
    }
    for (const EntryId id : ids_) {
      catalog_.make_newest({&id, 1});
      catalog_.unpin(id);
    }
    for (const HeldLabel& label : labels_) {
      if (label.id) catalog_.index.names.release(*label.id);
    }
    return std::move(ids_);
  }

 private:
  struct HeldLabel {
    std::optional<LabelId> id;
    uint32_t space = 0;
  };

  // How many blocks ahead the loops ask for memory, so that their cache misses overlap.
  static constexpr size_t kAhead = 8;

  std::vector<std::pair<uint64_t, Survivor*>> by_time_of_use() const {
    std::vector<std::pair<uint64_t, Survivor*>> order;
    order.reserve(found_.blocks.size());
    for (Survivor& block : found_.blocks) order.emplace_back(block.state.used_ms, &block);
    radix_sort(order, [](const auto& pair) { return pair.first; });
    return order;
  }

  void prefetch(const Survivor& block, const Key& key) const READS_INDEX {
    if (const auto label = labels_[block.label].id) {
      catalog_.index.prefetch(catalog_.index.names.space_of(*label), key);
    }
  }

  Names::Hold names_of(const Survivor& block) WRITES_INDEX {
    return {catalog_.index.names, *labels_[block.label].id};
  }

  // Returns false if the block cannot have an entry.
  bool pin_entry(const Survivor& block) WRITES_INDEX {
    HeldLabel& label = labels_[block.label];
    if (!label.id) {
      const std::string& space = found_.spaces[block.space];
      const Names::Hold names =
          catalog_.hold_names(catalog_.tenants.of_space(space), space, found_.labels[block.label]);
      catalog_.index.names.share(names.label());
      label = {names.label(), block.space};
    }
    if (label.space != block.space) return false;  // The store never writes such a pair.
    const EntryId id = catalog_.pin_or_create(names_of(block), block.key);
    if (id == kNoEntry) return false;
    if (id >= pending_.size()) pending_.resize(catalog_.index.end() + found_.blocks.size());
    if (pending_[id] != nullptr) {
      catalog_.unpin(id);
      return false;
    }
    pending_[id] = &block;
    ids_.push_back(id);
    return true;
  }

  // Heads go first, since attaching a block that has children walks up to its root.
  void restore_with_ancestors(EntryId id) WRITES_INDEX {
    while (id < pending_.size() && pending_[id] != nullptr) {
      const Survivor& block = *std::exchange(pending_[id], nullptr);
      const EntryId parent = pin_parent(block);
      path_.push_back({&block, id, parent});
      id = parent;
    }
    for (; !path_.empty(); path_.pop_back()) {
      const auto [block, entry, parent] = path_.back();
      catalog_.restore(entry, parent, *block, *labels_[block->label].id);
      // A peer has no manifest to read. Its tier finds out in time if the copy has gone.
      if (peer_ && block->state.has_cold_copy) catalog_.set_location(entry, {*peer_, 0, 1}, 0);
      catalog_.update_record(entry);
      if (parent != kNoEntry) catalog_.unpin(parent);
      last_ = entry;
    }
  }

  EntryId pin_parent(const Survivor& block) WRITES_INDEX {
    if (block.parent == block.key) return kNoEntry;
    const Names::Hold names = names_of(block);
    // A block often follows its parent, and then needs no search.
    if (!catalog_.index.is_named(catalog_.index[last_], names.space(), block.parent)) {
      return catalog_.pin_or_create(names, block.parent);
    }
    catalog_.pin(last_);
    return last_;
  }

  struct Step {
    const Survivor* block;
    EntryId entry;
    EntryId parent;
  };

  Catalog& catalog_;
  BlockRecords::Survivors& found_;
  std::vector<HeldLabel> labels_;
  std::optional<SegmentId> peer_;
  std::vector<EntryId> ids_;
  std::vector<const Survivor*> pending_;  // By entry, the blocks that have yet to be restored.
  std::vector<Step> path_;
  EntryId last_ = kNoEntry;
};

Recovery::Report Recovery::restore(uint64_t latest_tombstone, const IsVoid& is_void) {
  const MutexLock background(background_);
  BlockRecords& records = *catalog_.records;
  store_.restore_policy(load_snapshot(catalog_.arena.file()));
  BlockRecords::Survivors found = [&] {
    const WriteLock lock(core_.lock);
    return records.load();
  }();

  std::vector<bool> purged(found.labels.size());
  if (const uint64_t obeyed = records.purge_serial(); obeyed < latest_tombstone) {
    std::vector<bool> asked(purged.size());
    for (const BlockRecords::Survivor& block : found.blocks) {
      if (asked[block.label]) continue;
      asked[block.label] = true;
      purged[block.label] = is_void(found.spaces[block.space], found.labels[block.label], obeyed);
    }
  }

  const WriteLock lock(core_.lock);
  const std::vector<EntryId> ids = Restorer(catalog_, found).run(purged, core_.clock());
  records.raise_purge_serial(latest_tombstone);
  // The blocks that were used last are the likeliest to be asked for.
  unverified_.assign(ids.rbegin(), ids.rend());
  for (const EntryId id : ids) {
    if (core_.dirty.enabled() && !catalog_.index[id].has_location()) unwritten_.push_back(id);
  }
  return {ids.size(), found.blocks.size() - ids.size(), found.damaged_records,
          catalog_.arena.file().was_incomplete()};
}

}  // namespace ctxmem
