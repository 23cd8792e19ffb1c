// Reads the records that an earlier process left. A record whose checksum is right may still name
// one that was lost, so nothing in it is used before it has been checked.
#include <algorithm>
#include <unordered_map>

#include "base/radix_sort.h"
#include "dram/block_records.h"
#include "dram/record_formats.h"

namespace ctxmem {

class BlockRecords::Loader {
 public:
  explicit Loader(BlockRecords& owner) : owner_(owner) {}

  Survivors run() && {
    found_.blocks.reserve(owner_.table_.capacity());
    ranges_.reserve(owner_.table_.capacity());
    first_range_.reserve(owner_.table_.capacity());
    const uint64_t lost = owner_.table_.load([this](const RecordTable::Record& record) {
      if (!take(record)) rejected_.push_back(record.id);
    });
    found_.damaged_records = lost + rejected_.size();
    reject_unnamed_and_overlapping();
    allocate_and_hold_names();
    for (const RecordTable::Id id : rejected_) owner_.table_.erase(id);
    for (const auto& [id, name] : names_) {
      name.holders > 0 ? owner_.table_.set_stamp(id, name.holders) : owner_.table_.erase(id);
    }
    std::erase_if(found_.blocks, [this](const Survivor& block) {
      if (block.record == RecordTable::kNone) return true;
      if (!is_purged(block)) return false;
      owner_.zero(block);
      owner_.table_.erase(block.record);
      owner_.arena_.free(block.run, block.size);
      return true;
    });
    return std::move(found_);
  }

 private:
  struct Name {
    uint32_t kind;
    uint32_t position;
    uint64_t holders = 0;
  };
  struct OwnedRange {
    uint64_t offset;
    uint32_t size;
    uint32_t block;
  };

  static std::string text_of(ConstBytes bytes) {
    return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
  }

  bool take(const RecordTable::Record& record) {
    switch (record.kind) {
      case records::kBlockKind:
        return take_block(record);
      case records::kSpaceKind:
        names_[record.id] = {record.kind, static_cast<uint32_t>(found_.spaces.size())};
        found_.spaces.push_back(text_of(record.body));
        return true;
      case records::kLabelKind:
        return take_label(record);
      case records::kPurgeSerialKind:
        return take_purge_serial(record);
      default:
        return false;
    }
  }

  bool take_label(const RecordTable::Record& record) {
    if (record.body.size() < sizeof(records::LabelHead)) return false;
    const auto head = records::read_as<records::LabelHead>(record.body);
    const ConstBytes text = record.body.subspan(sizeof head);
    if (head.session_bytes > text.size()) return false;
    names_[record.id] = {record.kind, static_cast<uint32_t>(found_.labels.size())};
    found_.labels.push_back({text_of(text.first(head.session_bytes)),
                             text_of(text.subspan(head.session_bytes)), head.ttl_ms});
    return true;
  }

  // A kill in raise_purge_serial leaves two of these, and the higher holds.
  bool take_purge_serial(const RecordTable::Record& record) {
    if (record.body.size() != sizeof(uint64_t)) return false;
    RecordTable::Id lower = record.id;
    if (const auto serial = records::read_as<uint64_t>(record.body);
        serial > owner_.purge_serial_) {
      owner_.purge_serial_ = serial;
      std::swap(lower, owner_.purge_serial_record_);
    }
    if (lower != RecordTable::kNone) names_[lower] = {record.kind, 0};
    return true;
  }

  bool take_block(const RecordTable::Record& record) {
    if (record.body.size() <= sizeof(records::BlockHead)) return false;
    const auto head = records::read_as<records::BlockHead>(record.body);
    const size_t first = ranges_.size();
    uint64_t total = 0;
    for (ConstBytes rest = record.body.subspan(sizeof head); rest.size() >= sizeof(records::Piece);
         rest = rest.subspan(sizeof(records::Piece))) {
      const Arena::Range range = records::read_as<records::Piece>(rest).range();
      if (range.offset + range.size > owner_.arena_.capacity()) break;
      ranges_.push_back(range);
      total += range.size;
    }
    if (head.size == 0 || head.size > kMaxBlockBytes || total != Arena::footprint(head.size)) {
      ranges_.resize(first);
      return false;
    }
    first_range_.push_back(ranges_.size());
    const State state{record.stamp >> records::kFlagBits,
                      (record.stamp & records::kHasColdCopy) != 0};
    // Until allocate_and_hold_names, `space` and `label` hold the ids of their records.
    found_.blocks.push_back(
        {{head.key, head.parent, {}, head.size, state}, record.id, head.space, head.label});
    return true;
  }

  std::span<const Arena::Range> ranges_of(size_t block) const {
    return std::span(ranges_).subspan(first_range_[block],
                                      first_range_[block + 1] - first_range_[block]);
  }

  bool is_name(RecordTable::Id id, uint32_t kind) const {
    const auto name = names_.find(id);
    return name != names_.end() && name->second.kind == kind;
  }

  // The names of such a block may have been erased already.
  bool is_purged(const Survivor& block) const {
    return (owner_.table_.stamp(block.record) & records::kPurged) != 0;
  }

  void reject(Survivor& block) {
    if (block.record == RecordTable::kNone) return;
    rejected_.push_back(std::exchange(block.record, RecordTable::kNone));
    ++found_.damaged_records;
  }

  void reject_unnamed_and_overlapping() {
    by_offset_.reserve(ranges_.size());
    for (uint32_t i = 0; i < found_.blocks.size(); ++i) {
      Survivor& block = found_.blocks[i];
      if (!is_purged(block) && !(is_name(block.space, records::kSpaceKind) &&
                                 is_name(block.label, records::kLabelKind))) {
        reject(block);
      }
      for (const Arena::Range range : ranges_of(i)) {
        by_offset_.push_back({range.offset, static_cast<uint32_t>(range.size), i});
      }
    }
    radix_sort(by_offset_, [](const OwnedRange& range) { return range.offset; });
    uint64_t end = 0;
    for (const OwnedRange& range : by_offset_) {
      if (range.offset < end) reject(found_.blocks[range.block]);
      end = std::max(end, range.offset + range.size);
    }
  }

  void allocate_and_hold_names() {
    const auto hold = [this](RecordTable::Id id) {
      Name& name = names_.at(id);
      ++name.holders;
      return name.position;
    };
    std::vector<bool> kept(found_.blocks.size());
    for (size_t i = 0; i < kept.size(); ++i) {
      Survivor& block = found_.blocks[i];
      if (block.record == RecordTable::kNone) continue;
      kept[i] = true;
      block.run = owner_.arena_.run_of(ranges_of(i));
      if (is_purged(block)) continue;
      block.space = hold(block.space);
      block.label = hold(block.label);
    }
    ranges_.clear();
    for (const OwnedRange& range : by_offset_) {
      if (kept[range.block]) ranges_.push_back({range.size, range.offset});
    }
    owner_.arena_.occupy(ranges_);
  }

  BlockRecords& owner_;
  Survivors found_;
  // The records that stay only if a block names them.
  std::unordered_map<RecordTable::Id, Name> names_;
  // Block i lies in ranges [first_range_[i], first_range_[i + 1]).
  std::vector<Arena::Range> ranges_;
  std::vector<size_t> first_range_{0};
  std::vector<OwnedRange> by_offset_;
  std::vector<RecordTable::Id> rejected_;
};

BlockRecords::Survivors BlockRecords::load() { return Loader(*this).run(); }

}  // namespace ctxmem
