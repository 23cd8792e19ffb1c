#pragma once

#include <memory>
#include <vector>

#include "dram/arena.h"
#include "index/interner.h"
#include "types/block.h"
#include "types/rank.h"

namespace ctxmem {

using EntryId = uint32_t;
using SpaceId = uint32_t;
using LabelId = uint32_t;
using TenantId = uint16_t;
constexpr EntryId kNoEntry = 0;
constexpr TenantId kMaxTenants = 1 << 13;

// Each tenant pays for its own labels, so two share none.
struct TenantLabel : Label {
  TenantId tenant = 0;

  auto operator<=>(const TenantLabel& other) const {
    return std::tie(tenant, session, salt, ttl_ms) <=>
           std::tie(other.tenant, other.session, other.salt, other.ttl_ms);
  }
  bool operator==(const TenantLabel&) const = default;
};

// An entry's place in one eviction order; see LeafLru.
struct LruNode {
  EntryId older = kNoEntry;
  EntryId newer = kNoEntry;
  uint32_t children : 29 = 0;  // members of this order that name the entry as their parent
  uint32_t member : 1 = 0;
  uint32_t parked : 1 = 0;
  uint32_t demoted : 1 = 0;
};

using SegmentId = uint32_t;

// Where a block's cold copy lies.
struct Location {
  SegmentId segment = 0;
  uint32_t offset = 0;
  uint32_t length = 0;
  bool operator==(const Location&) const = default;
};

// A key that the node knows. It need not have a payload: it may be awaited, or be the parent of
// a block that has one.
struct Entry {
  Key key{};
  SpaceId space = 0;
  LabelId label = 0;
  EntryId parent = kNoEntry;  // changes only while the entry is in no eviction order
  uint32_t size = 0;
  Arena::Run run{};
  uint64_t used_ms = 0;
  LruNode dram;
  uint32_t pins : 31 = 0;       // transfers that use it; its run stays put until they are over
  uint32_t prefetched : 1 = 0;  // and not read since
  uint8_t codec = 0;            // of the cold copy; opaque here
  bool named : 1 = false;       // find() reaches it. A dropped entry is unnamed until its pins go
  bool resident : 1 = false;    // `run` holds its payload
  bool stand_in : 1 = false;    // ties later puts of an overlong chain to its stored head
  bool dirty : 1 = false;       // pinned by write-behind
  bool loading : 1 = false;     // pinned while a tier fills `run`
  bool prefetch_queued : 1 = false;  // in the prefetch queue
  bool suspect : 1 = false;          // its last load failed, so a put replaces it
  bool reused : 1 = false;           // since the cold copy was written
  bool promising : 1 = false;        // it or its chain has been asked for again
  bool purged : 1 = false;           // its memory is zeroed when it goes
  bool held : 1 = false;             // pinned for a session, so it does not expire
  uint32_t tenant : 13 = 0;
  LruNode cold;  // a member exactly while `location` is valid
  Location location;
  ChainId chain = kNoChain;  // that used it last
  // Among the entries of its label, if that names a session.
  EntryId earlier = kNoEntry;
  EntryId later = kNoEntry;

  bool stored() const { return named && (resident || cold.member); }
  bool ordered() const { return dram.member || cold.member; }
  bool has_children() const { return dram.children > 0 || cold.children > 0; }
};
static_assert(sizeof(Entry) == 104, "with its hash slot, a block must cost under 128 bytes");

// Entries, and a hash table from (namespace, key) to them. Not thread-safe.
class Index {
 public:
  explicit Index(size_t max_entries);

  // References stay valid until the entry is destroyed.
  Entry& operator[](EntryId id) { return chunks_[id / kChunk][id % kChunk]; }
  const Entry& operator[](EntryId id) const { return chunks_[id / kChunk][id % kChunk]; }

  EntryId find(SpaceId space, const Key& key) const;
  // As find(), with the cache misses of the batch overlapped.
  void find_all(SpaceId space, Keys keys, EntryId* out) const;

  // The entries that were first put with this session, oldest first within each label.
  std::vector<EntryId> of_session(TenantId tenant, const std::string& session) const;

  // Requires room() > 0, and that the key is absent.
  EntryId create(SpaceId space, const Key& key, LabelId label);
  void relabel(EntryId id, LabelId label);
  void unname(EntryId id);
  void destroy(EntryId id);

  size_t size() const { return size_; }
  size_t room() const { return max_entries_ - size_; }
  // Ids lie in [1, end()).
  EntryId end() const { return end_; }

  Interner<std::string> spaces;
  Interner<TenantLabel> labels;

 private:
  static constexpr size_t kChunk = 16384;
  struct Slot {
    uint32_t hash = 0;
    EntryId id = kNoEntry;
  };

  uint32_t hash(SpaceId space, const Key& key) const;
  EntryId probe(uint32_t hash, SpaceId space, const Key& key) const;
  void place(Slot slot);
  void join_label(EntryId id, LabelId label);
  void leave_label(EntryId id);
  size_t home(uint32_t hash) const { return hash & (slots_.size() - 1); }
  size_t after(size_t at) const { return (at + 1) & (slots_.size() - 1); }

  size_t max_entries_;
  std::array<uint64_t, 3> seeds_;  // keys come from clients, and need not look random
  std::vector<Slot> slots_;        // linear probing, at most three quarters full
  std::vector<std::unique_ptr<Entry[]>> chunks_;
  std::vector<EntryId> latest_by_label_;
  EntryId end_ = 1;
  EntryId first_unused_ = kNoEntry;  // chained through Entry::parent
  size_t size_ = 0;
};

}  // namespace ctxmem
