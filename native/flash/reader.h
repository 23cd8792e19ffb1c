#pragma once

#include "flash/format.h"
#include "flash/read_queue.h"
#include "flash/scratch.h"
#include "flash/segment_files.h"

namespace ctxmem::flash {

// Reads records from segments, and verifies, decrypts and decodes them. A record that is damaged or
// cannot be read costs only its own block. Each thread has its own Reader.
class Reader {
 public:
  using Outcome = TierPort::Outcome;

  // What went wrong with one segment.
  struct SegmentErrors {
    size_t damaged_blocks = 0;
    std::exception_ptr error;  // the first read that failed
  };

  struct Result {
    std::vector<Outcome> outcomes;
    std::map<SegmentId, SegmentErrors> troubles;
  };

  // Cold blocks and the memory for them, as in a Batch.
  struct Blocks {
    std::span<const Origin> origins;
    std::span<const Row> rows;
    std::span<const SegmentId> segments;
    std::span<const Bytes> pieces;
    std::span<const size_t> first_piece;
  };

  using Report = std::function<void(SegmentId, const SegmentErrors&)>;

  explicit Reader(SegmentFiles& files, bool may_use_io_uring = true)
      : files_(files), queue_(may_use_io_uring) {}

  // Fills the blocks that gets and prefetches ask of that tier, until the port closes.
  // SegmentErrors is reported before any get learns of it.
  void serve(TierPort& port, Tier tier, size_t batch_bytes, const Report& report);

  // Fills the blocks' memory.
  Result load(const Blocks& blocks);

  // Puts the records' payloads end to end into `out`, decrypted but still compressed. Each takes
  // kTagBytes less than its record, also if it is damaged.
  Result unseal(SegmentId segment, ManifestView manifest, Bytes out);

 private:
  // Takes a row's number and its stored bytes. False if they are damaged.
  using Open = std::function<bool(size_t, const SegmentKey&, ConstBytes)>;

  // Rows that lie close together in one segment, and are fetched in one read.
  struct Range {
    SegmentId id;
    SegmentFiles::Segment segment;
    std::span<const uint32_t> rows;
    uint64_t start;
    uint64_t end;
  };

  struct Job {
    std::span<const Row> rows;
    Open open;
    Result result;
  };

  Result read(std::span<const Row> rows, std::span<const SegmentId> segments, Open open,
              bool only_readable);
  std::vector<Range> plan(std::span<const Row> rows, std::span<const SegmentId> segments,
                          std::span<const uint32_t> order);
  void read_from_one_source(std::span<const Range> ranges, Job& job);
  size_t read_window(std::span<const Range> ranges, Job& job);
  void deliver(const Range& range, const Read& read, Job& job);
  bool decode(const Blocks& blocks, size_t number, const SegmentKey& key, ConstBytes sealed);

  SegmentFiles& files_;
  ReadQueue queue_;
  RecordCipher cipher_;
  Scratch stored_;
  Scratch compressed_;
  Scratch whole_;
  std::vector<Range> moved_;  // to another source while they were being read
};

}  // namespace ctxmem::flash
