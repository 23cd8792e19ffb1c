#pragma once

#include <vector>

#include "index/cold_run.h"
#include "index/entry_table.h"
#include "index/names.h"
#include "index/record_pool.h"

namespace ctxmem {

// Entries, a hash table from (namespace, key) to them, and a list of each label's entries.
//
// An entry with a cold copy is a member of a ColdRun. One that is nothing more than that is
// compact, and every other has EntryDetails. A label's list consists of its cold runs, and of its
// entries that are in none.
//
// Nearly all blocks of a large node are only on flash, so the layout is made for those:
//
//   Part          Bytes  Exists for
//   Entry         48     Each key
//   Hash slot     10     Each key. A slot has 5 bytes, and about half of the slots are free.
//   ColdRun       32     Up to 32 cold blocks with the same label, size, segment, codec and tier
//   EntryDetails  48     An entry that is in DRAM or pinned, has no cold copy, has a child in DRAM,
//                        or has more than seven cold children
//
// A cold block therefore takes 60 bytes, or 90 if it is alone in its run, and a block in DRAM takes
// 108. A DRAM file adds up to 4 bytes. A label is stored once for all of its blocks.
//
// The index is never resized at once: its table splits one page at a time, and its arrays grow by
// chunks that never move. Totals are counters that each change updates, so `status` and `top` read
// no entries, and a purge walks only the lists of the labels that match.
class Index {
 public:
  // The memory that a block takes, if it was written with its neighbours in its chain. A block in
  // DRAM may have a cold copy too.
  static constexpr size_t kBytesPerColdBlock = sizeof(Entry) + EntryTable::kBytesPerEntry + 2;
  static constexpr size_t kBytesPerDramBlock = kBytesPerColdBlock + sizeof(EntryDetails);

  // How many keys find_group() takes.
  static constexpr size_t kGroup = 32;
  using IdGroup = std::array<EntryId, kGroup>;

  explicit Index(size_t max_entries);

  // An entry never moves. That of kNoEntry is blank, and so is not stored().
  Entry& operator[](EntryId id) READS_INDEX { return entries_[id]; }
  const Entry& operator[](EntryId id) const READS_INDEX { return entries_[id]; }

  EntryId find(SpaceId space, const Key& key) const READS_INDEX;
  EntryId find(std::string_view space, const Key& key) const READS_INDEX;
  // Starts to load what find() will read first.
  void prefetch(SpaceId space, const Key& key) const READS_INDEX {
    table_.prefetch(hash(space, key));
  }
  // As find() for the first kGroup keys, with their cache misses overlapped. `with_details` starts
  // to load those too.
  IdGroup find_group(std::optional<SpaceId> space, Keys keys,
                     bool with_details = false) const READS_INDEX;
  // Whether find() would give this entry.
  bool is_named(const Entry& entry, SpaceId space, const Key& key) const READS_INDEX {
    return entry.named() && has_key(entry, space, key);
  }

  // Those of a compact entry are blank. The accessors that a request calls for each block are
  // inlined by force, since the compiler's budget for a folder runs out before it gets to them.
  [[gnu::always_inline]] const EntryDetails& details(const Entry& entry) const READS_INDEX {
    return details_[entry.details_id()];
  }
  [[gnu::always_inline]] const EntryDetails& details(EntryId id) const READS_INDEX {
    return details(entries_[id]);
  }
  // The details to change, which a compact entry first gets. They stay until compact_if_idle().
  [[gnu::always_inline]] EntryDetails& expand(EntryId id) WRITES_INDEX {
    Entry& entry = entries_[id];
    if (entry.compact_) add_details(entry);
    debug_check(entry.details_id() != 0);
    return details_[entry.details_id()];
  }
  // Takes the details from an entry that has a cold copy, and is not pinned or known to DRAM.
  void compact_if_idle(EntryId id) WRITES_INDEX;
  // Requires that the entry is in the DRAM order.
  [[gnu::always_inline]] LruNode& dram_node(const Entry& entry) USES_POLICY {
    debug_check(details(entry).in_dram_order);
    return details_[entry.word_ & kIdMask].dram;
  }

  [[gnu::always_inline]] LabelId label_id(const Entry& entry) const READS_INDEX {
    return entry.has_location() ? runs_[entry.owner_].label : entry.owner_;
  }
  const Names::LabelRecord& label_record(const Entry& entry) const READS_INDEX {
    return names.record(label_id(entry));
  }
  const Label& label_of(const Entry& entry) const READS_INDEX {
    return names.label(label_id(entry));
  }
  SpaceId space_id(const Entry& entry) const READS_INDEX { return label_record(entry).space; }
  const std::string& space_of(const Entry& entry) const READS_INDEX {
    return *names.space(space_id(entry)).name;
  }
  TenantId tenant_of(EntryId id) const READS_INDEX { return label_record(entries_[id]).tenant; }
  [[gnu::always_inline]] uint32_t size_of(const Entry& entry) const READS_INDEX {
    return entry.has_location() ? runs_[entry.owner_].size : details(entry).size;
  }
  uint32_t size_of(EntryId id) const READS_INDEX { return size_of(entries_[id]); }
  // These three give zeros for an entry without a location.
  SegmentId segment_of(const Entry& entry) const READS_INDEX { return run_of(entry).segment; }
  Tier tier_of(const Entry& entry) const READS_INDEX { return run_of(entry).tier; }
  ColdCopy cold_copy(const Entry& entry) const READS_INDEX {
    if (!entry.has_location()) return {};
    const ColdRun& run = runs_[entry.owner_];
    const uint32_t low = entry.compact_ ? entry.word_ : details(entry).place;
    return {run.location_of(uint64_t{entry.used.spare()} << 32 | low), run.codec, run.tier};
  }
  BlockSummary summary(const Entry& entry) const READS_INDEX {
    return {size_of(entry), entry.resident(),
            entry.has_location() ? std::optional(tier_of(entry)) : std::nullopt};
  }

  bool is_ordered(const Entry& entry) const READS_INDEX {
    return entry.has_location() || details(entry).in_dram_order;
  }
  // How many members of that order name the entry as their parent.
  uint32_t children(const Entry& entry, Order order) const READS_INDEX {
    if (entry.compact_) return order == Order::kCold ? entry.cold_children_ : 0;
    return details(entry).children[static_cast<size_t>(order)];
  }
  bool has_children(const Entry& entry) const READS_INDEX {
    return children(entry, Order::kCold) > 0 || children(entry, Order::kDram) > 0;
  }
  void count_child(EntryId parent, Order order, int sign) WRITES_INDEX;

  // The entries that were first put with this session, roughly oldest first within each label.
  std::vector<EntryId> of_session(TenantId tenant, const std::string& session) const READS_INDEX;

  // Makes an entry in the label's namespace. Requires room() > 0, and that the key is absent.
  EntryId create(const Key& key, LabelId label) WRITES_INDEX;
  void set_resident(EntryId id, bool resident) WRITES_INDEX;
  // These four require an entry without a location. The new label is of the same namespace.
  void relabel(EntryId id, LabelId label) WRITES_INDEX;
  void set_parent(EntryId id, EntryId parent) WRITES_INDEX;
  void set_size(EntryId id, uint32_t size) WRITES_INDEX;
  void set_cold_copy(EntryId id, const ColdCopy& copy) WRITES_INDEX;
  // Requires an entry with a location.
  void clear_cold_copy(EntryId id) WRITES_INDEX;
  void unname(EntryId id) WRITES_INDEX;
  void destroy(EntryId id) WRITES_INDEX;

  // Goes through the entries that a label has at the start, while others change its list. It may
  // visit later ones too. It lives under a WriteLock, which may be yielded between two visits.
  class LabelWalk {
   public:
    LabelWalk(Index& index, LabelId label) WRITES_INDEX;
    LabelWalk(const LabelWalk&) = delete;
    LabelWalk& operator=(const LabelWalk&) = delete;
    ~LabelWalk() NO_THREAD_SAFETY_ANALYSIS { --index_.names.record(hold_.label()).walks; }

    // Calls visit(id) on the next entry, if there is one. That must leave the entry without a
    // location, and must create none.
    template <typename Visit>
    bool visit_next(Visit visit) WRITES_INDEX {
      const EntryId id = left_ > 0 ? index_.earliest_of(hold_.label()) : kNoEntry;
      if (id == kNoEntry) return false;
      --left_;
      visit(id);
      if (index_.label_id(index_[id]) == hold_.label()) index_.make_latest(id);
      return true;
    }

   private:
    Index& index_;
    const Names::Hold hold_;
    uint32_t left_;
  };

  size_t size() const READS_INDEX { return size_; }
  size_t room() const READS_INDEX { return max_entries_ - size_; }
  // Ids lie in [1, end()).
  EntryId end() const READS_INDEX { return static_cast<EntryId>(entries_.size()); }
  // What the entries that exist now take, with the hash table but without names.
  size_t bytes() const READS_INDEX {
    return size_ * sizeof(Entry) + details_.size() * sizeof(EntryDetails) +
           runs_.size() * sizeof(ColdRun) + table_.bytes();
  }

  Names names GUARDED_BY(may::read_index);

 private:
  // A node of a label's list is an entry's id, or a cold run's with this bit.
  using Node = uint32_t;
  static constexpr Node kRunNode = Node{1} << 31;

  uint64_t hash(SpaceId space, const Key& key) const;
  void rehash(std::span<const EntryId> ids, std::span<uint64_t> hashes) const READS_INDEX;
  bool has_key(const Entry& entry, SpaceId space, const Key& key) const READS_INDEX {
    return std::memcmp(&entry.key, &key, sizeof key) == 0 && space_id(entry) == space;
  }
  EntryId probe(uint64_t hash, SpaceId space, const Key& key) const READS_INDEX;
  void add_details(Entry& entry) WRITES_INDEX;

  const ColdRun& run_of(const Entry& entry) const READS_INDEX {
    return runs_[entry.has_location() ? entry.owner_ : 0];
  }
  uint32_t run_to_join(const Entry& entry, const ColdCopy& copy) const READS_INDEX;
  bool leave_run(EntryId id) WRITES_INDEX;

  LabelLinks& links_of(Node node) WRITES_INDEX;
  // With an `earlier` of 0, the node becomes the label's earliest.
  void link_after(LabelId label, Node earlier, Node node) WRITES_INDEX;
  void unlink(LabelId label, Node node) WRITES_INDEX;
  EntryId earliest_of(LabelId label) const READS_INDEX;
  void make_latest(EntryId id) WRITES_INDEX;

  size_t max_entries_;
  std::array<uint64_t, 3> seeds_;  // keys come from clients, and need not look random
  EntryTable table_;
  StableArray<Entry> entries_;
  RecordPool<EntryDetails> details_;
  RecordPool<ColdRun> runs_;
  EntryId first_unused_ = kNoEntry;  // chained through Entry::previous_
  size_t size_ = 0;
};

}  // namespace ctxmem
