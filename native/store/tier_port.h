#pragma once

#include "store/core.h"

namespace ctxmem {

// One block's record in a segment. Its layout is a stored format; see ctxmem/index/manifest.py.
struct Row {
  Key key{};
  Key parent{};
  uint64_t used_ms = 0;
  uint32_t offset = 0;
  uint32_t length = 0;  // as stored; 0 for a block that was not written
  uint32_t size = 0;
  uint32_t origin = 0;  // which of the manifest's origins
  uint8_t codec = 0;
  uint8_t has_parent = 0;
  std::array<uint8_t, 6> zero{};
};
static_assert(sizeof(Row) == 64);

struct Origin {
  std::string space;
  Label label;
};

// Describes records, for as long as `rows` lives.
struct ManifestView {
  std::span<const Origin> origins;
  std::span<Row> rows;
};

// What a block is worth to a tier that cannot keep everything.
enum class Worth : uint8_t { kDead = 0, kLive = 1, kWanted = 2 };

class TierPort;

// Blocks lent to a tier, to write or to fill. Their memory stays put until it is settled, and one
// that goes unsettled counts as failed.
class Batch {
 public:
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;
  ~Batch() { abandon(); }
  void abandon();

  std::vector<Origin> origins;
  std::vector<Row> rows;
  std::vector<SegmentId> segments;  // where each is to be read
  // Block i lies in pieces [first_piece[i], first_piece[i + 1]).
  std::vector<Bytes> pieces;
  std::vector<size_t> first_piece{0};

 private:
  friend class TierPort;
  explicit Batch(TierPort& port) : port_(port) {}

  TierPort& port_;
  std::vector<WriteBehind::Item> dirty_;
  LoadQueue::Taken loads_;
  LabelId last_label_ = 0;  // of the last origin
};

// The Store as cold tiers see it: queues to work off, and the mirror of their index. Thread-safe.
class TierPort {
 public:
  enum class Outcome : uint8_t { kFailed = 0, kFilled = 1, kDamaged = 2 };

  struct KeyLocation {
    size_t key;
    Origin origin;
    bool in_dram;
    SegmentId segment;  // 0: no cold copy
  };

  // What reclaim chooses from.
  struct VolumeSurvey {
    SegmentTable::Usage usage;
    std::vector<SegmentTable::Candidate> emptiest;
    std::vector<SegmentTable::Candidate> oldest;
  };

  explicit TierPort(StoreCore& core) : core_(core) {}

  // From here on, puts are written behind.
  void enable();
  // While no tier can be written, puts and flushes do not wait.
  void set_writable(bool writable);
  // Wakes every waiting call, for good.
  void close();

  // Null if nothing came within `wait`.
  std::unique_ptr<Batch> take_dirty(size_t max_bytes, size_t max_blocks, Millis wait);
  // For a writer that has just written a batch. Null unless another is due within moments, no flush
  // can be synced, and no purge has begun since purges() gave that count.
  std::unique_ptr<Batch> take_more_dirty(size_t max_bytes, size_t max_blocks, uint64_t purges);
  uint64_t purges();
  // kWanted: it has been asked for again, or its chain has.
  std::vector<Worth> appraise(const Batch& batch);
  // `rows` are the batch's, with their places in the segment filled in.
  void written(Batch& batch, SegmentId segment, std::span<const Row> rows);
  void put_back(Batch& batch);

  // The ticket that a flush wants synced and that is fully written; 0 if none within `wait`.
  uint64_t take_sync(Millis wait);
  void synced(uint64_t ticket);
  // Written blocks were lost before they were synced.
  void count_loss(uint64_t blocks);
  uint64_t last_ticket();

  // Null once the port is closed.
  std::unique_ptr<Batch> take_loads(Tier tier, size_t max_bytes, size_t max_blocks);
  void loaded(Batch& batch, std::span<const Outcome> outcomes);

  // Ids lie in [1, kSegmentIds).
  void add_segment(SegmentId segment, uint64_t serial, Tier tier);
  void seal_segment(SegmentId segment, const SegmentTable::Sealed& sealed);
  // The segment now lies on another tier, where its blocks are counted from here on.
  void move_segment(SegmentId segment, Tier tier, ManifestView manifest);
  void set_online(std::span<const SegmentId> segments, bool online);
  // Blocks that still have their cold copy there lose it.
  void remove_segments(std::span<const SegmentId> segments);
  // Of each, the live records' bytes, with the most that naming each of them takes.
  std::vector<uint64_t> live_bytes(std::span<const SegmentId> segments);
  // Over all tenants: the blocks that lookups have missed since they were evicted, and those that
  // puts have stored.
  std::pair<uint64_t, uint64_t> evicted_and_stored();
  // Lists up to `count` sealed segments of each kind.
  VolumeSurvey survey_volume(VolumeId volume, size_t count);

  // Makes records known. Of two copies of a block, the later one counts. A block that is in DRAM
  // takes a record only if it came back from the DRAM file with a cold copy of that size and label.
  void adopt(SegmentId segment, ManifestView manifest);
  // kWanted: used since it was written. Brings `used_ms` up to date.
  std::vector<Worth> survey(SegmentId segment, ManifestView manifest);
  // Points live records to their copies; with `to` 0 they are given up.
  void relocate(SegmentId from, ManifestView manifest, SegmentId to,
                std::span<const uint32_t> offsets);
  // Gives up the cold copies least worth keeping, until that many bytes of segments or that many
  // blocks are freed. Returns the blocks.
  uint64_t trim(uint64_t stored_bytes, uint64_t max_blocks = UINT64_MAX);

  // Hides the blocks, zeroes those in DRAM that are not pinned, and returns how many there were.
  uint64_t purge(const BlockFilter& filter);
  // Waits for the pinned ones and zeroes them, and also the free memory that blocks have left. If
  // it returns false, Store::sweep() does the rest.
  bool finish_erasure(Millis timeout);
  // In any namespace. Does not count as a use.
  std::vector<KeyLocation> locate(Keys keys);
  // Every namespace that the index knows, even if it has no stored block.
  std::map<std::string, BlockTotals> spaces();
  std::map<std::string, uint64_t> counters();
  // The memory that the index needs for its present entries, without their names.
  uint64_t index_bytes();

 private:
  bool is_write_due() const WRITES_INDEX;
  std::unique_ptr<Batch> lend_dirty(size_t max_bytes, size_t max_blocks) WRITES_INDEX;
  void describe(EntryId id, Batch& batch) const READS_INDEX;
  // Calls visit(i, id) for each row whose record is its block's cold copy.
  template <typename Visit>
  void for_each_live(SegmentId segment, ManifestView manifest, Visit visit);
  void adopt_rows(WriteLock& lock, SegmentId segment, std::span<const Row> rows,
                  const Origin& origin) WRITES_INDEX;
  void drop_if_superseded(EntryId id, SegmentId segment) WRITES_INDEX;
  void merge_row(SegmentId segment, const Row& row, const Names::Hold& names,
                 uint64_t now_ms) WRITES_INDEX;
  uint64_t purge_label(WriteLock& lock, LabelId label) WRITES_INDEX;

  StoreCore& core_;
  Catalog& catalog_ = core_.catalog;
  size_t demanded_batches_ GUARDED_BY(may::use_policy) = 0;
  uint64_t purges_ GUARDED_BY(may::use_policy) = 0;
  bool closed_ GUARDED_BY(may::use_policy) = false;
};

}  // namespace ctxmem
