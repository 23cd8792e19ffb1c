#pragma once

#include "flash/compression.h"
#include "flash/format.h"
#include "flash/scratch.h"

namespace ctxmem::flash {

// Compresses and seals blocks, and appends them in extents to one open segment after another. Not
// thread-safe. After a call has thrown, the segment must take no more bytes, since that could use a
// nonce twice.
class Writer {
 public:
  // Writes all of the bytes at that offset of the segment, or throws.
  using Sink = std::function<void(ConstBytes, uint64_t offset)>;
  using ChooseCodec = std::function<Codec(const std::string& space)>;

  // Upper bounds on what an extent adds to its segment and to the footer's manifest.
  struct SpaceNeeded {
    size_t extent = 0;
    size_t manifest = 0;

    static SpaceNeeded of(std::span<const Origin> origins, size_t rows, size_t payload_bytes);
    // Of a segment that holds only this extent.
    size_t segment_bytes() const;
  };

  // Which blocks are written.
  struct Admission {
    int least_worth;
    uint64_t largest_block;
  };

  // Blocks that were left unwritten.
  struct Refusals {
    uint64_t oversized = 0;
    uint64_t turned_away = 0;
  };

  static constexpr size_t kMaxExtentBlocks = 4096;

  // It stays the caller's descriptor.
  static Sink sink_for(int fd);

  explicit Writer(ChooseCodec choose) : choose_(std::move(choose)) {}

  // Starts on a segment of at most `size` bytes, whose header is written already.
  void begin(SegmentId segment, const SegmentKey& key, uint64_t size, Sink sink);
  bool fits(const SpaceNeeded& need) const;

  // The room that the batch's admitted blocks need. If it has none, this settles it.
  std::optional<SpaceNeeded> need_of(TierPort& port, Batch& batch, const Admission& admission);
  // Writes the batch and settles it, or puts it back if it does not fit. Then it does the same with
  // further batches that fit, for as long as TierPort::take_more_dirty() gives some, but only for a
  // fraction of a second. If it throws, the batch that it was writing has been put back.
  void write_behind(TierPort& port, Batch& batch, const Admission& admission, uint64_t purges,
                    size_t extent_bytes);
  // Writes payloads that are compressed already, and fills in the rows' offsets. They must fit.
  void append(ManifestView manifest, std::span<const ConstBytes> payloads);
  void write_footer();

  uint64_t length() const { return length_; }
  // The manifest of all that the segment holds.
  const std::vector<Origin>& origins() const { return origins_; }
  const std::vector<Row>& rows() const { return rows_; }
  Refusals take_refusals() { return std::exchange(refusals_, {}); }

 private:
  // Takes a row and its number. Returns its payload, and sets its codec.
  using Pack = std::function<ConstBytes(Row&, size_t)>;

  // The part of a batch that is to be written.
  struct Admitted {
    std::vector<Origin> origins;
    std::vector<Row> rows;
    std::vector<size_t> numbers;  // of those rows in the batch
    SpaceNeeded need;
    Refusals refusals;
  };

  static Admitted admit(TierPort& port, const Batch& batch, const Admission& admission);
  void write_batch(TierPort& port, Batch& batch, Admitted admitted);
  ConstBytes pack(const Batch& batch, size_t number, Row& row);
  Codec codec_for(const std::string& space);
  void write_records(ManifestView manifest, const SpaceNeeded& need, const Pack& pack);
  void write_extent(Bytes memory, size_t records_end, std::span<const Origin> origins,
                    std::span<const Row> rows);

  ChooseCodec choose_;
  std::map<std::string, Codec> codecs_;
  RecordCipher records_;
  Scratch extent_;
  Scratch gathered_;
  Scratch compressed_;
  Refusals refusals_;

  SegmentId segment_ = 0;
  SegmentKey key_;
  std::unique_ptr<Cipher> manifests_;
  Sink sink_;
  uint64_t size_ = 0;
  uint64_t length_ = 0;
  size_t manifest_bytes_ = 0;
  std::vector<Origin> origins_;
  std::map<std::pair<std::string, Label>, uint32_t> origin_numbers_;
  std::vector<Row> rows_;
};

}  // namespace ctxmem::flash
