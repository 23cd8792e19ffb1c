#pragma once

#include <vector>

#include "index/hash_table.h"
#include "index/names.h"

namespace ctxmem {

// Entries, a hash table from (namespace, key) to them, and a list of each label's entries.
class Index {
 public:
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
  void prefetch(SpaceId space, const Key& key) const { table_.prefetch(hash(space, key)); }
  // As find() for the first kGroup keys, with their cache misses overlapped.
  IdGroup find_group(std::optional<SpaceId> space, Keys keys) const READS_INDEX;

  const std::string& space_of(const Entry& entry) const READS_INDEX {
    return *names.space(entry.space).name;
  }
  const Label& label_of(const Entry& entry) const READS_INDEX { return names.label(entry.label); }
  TenantId tenant_of(EntryId id) const READS_INDEX {
    return names.space(entries_[id].space).tenant;
  }
  // The entries that were first put with this session, oldest first within each label.
  std::vector<EntryId> of_session(TenantId tenant, const std::string& session) const READS_INDEX;

  // Makes an entry in the label's namespace. Requires room() > 0, and that the key is absent.
  EntryId create(const Key& key, LabelId label) WRITES_INDEX;
  // The new label is of the same namespace.
  void relabel(EntryId id, LabelId label) WRITES_INDEX;
  // Makes the label's earliest entry its latest, and returns it; or kNoEntry if it has none. This
  // lets a caller go through the list while others change it.
  EntryId rotate(LabelId label) WRITES_INDEX;
  void unname(EntryId id) WRITES_INDEX;
  void destroy(EntryId id) WRITES_INDEX;

  size_t size() const READS_INDEX { return size_; }
  size_t room() const READS_INDEX { return max_entries_ - size_; }
  // Ids lie in [1, end()).
  EntryId end() const READS_INDEX { return static_cast<EntryId>(entries_.size()); }

  Names names GUARDED_BY(may::read_index);

 private:
  uint32_t hash(SpaceId space, const Key& key) const;
  EntryId probe(uint32_t hash, SpaceId space, const Key& key) const;
  void link_to_label(EntryId id) WRITES_INDEX;
  void unlink_from_label(EntryId id) WRITES_INDEX;

  size_t max_entries_;
  std::array<uint64_t, 3> seeds_;  // keys come from clients, and need not look random
  HashTable table_;
  StableArray<Entry> entries_;
  EntryId first_unused_ = kNoEntry;  // chained through Entry::parent
  size_t size_ = 0;
};

}  // namespace ctxmem
