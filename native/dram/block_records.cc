#include "dram/block_records.h"

#include <algorithm>

#include "dram/record_formats.h"

namespace ctxmem {
namespace {

using records::BlockHead;

uint64_t stamp_of(BlockRecords::State state) {
  return state.used_ms << records::kFlagBits | (state.has_cold_copy ? records::kHasColdCopy : 0);
}

template <typename T>
std::string_view chars_in(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

ConstBytes bytes_in(std::string_view chars) { return std::as_bytes(std::span(chars)); }

}  // namespace

RecordTable::Id& BlockRecords::RecordMap::operator[](uint32_t number) {
  const size_t chunk = number / kChunk;
  if (chunk >= chunks_.size()) chunks_.resize(chunk + 1);
  if (!chunks_[chunk]) chunks_[chunk] = std::make_unique<RecordTable::Id[]>(kChunk);
  return chunks_[chunk][number % kChunk];
}

void BlockRecords::hold_name(RecordTable::Id name) {
  if (name != RecordTable::kNone) table_.set_stamp(name, table_.stamp(name) + 1);
}

// Returns true if that has erased the name.
bool BlockRecords::release_name(RecordTable::Id name) {
  if (name == RecordTable::kNone) return false;
  const uint64_t holders = table_.stamp(name) - 1;
  holders > 0 ? table_.set_stamp(name, holders) : table_.erase(name);
  return holders == 0;
}

void BlockRecords::release_name(RecordTable::Id name, RecordTable::Id& mapped) {
  if (release_name(name) && mapped == name) mapped = RecordTable::kNone;
}

bool BlockRecords::add(Ids ids, const Block& block, uint32_t checksum, std::string_view space,
                       const Label& label) {
  RecordTable::Id& space_record = spaces_[ids.space];
  if (space_record == RecordTable::kNone) {
    space_record = table_.add(records::kSpaceKind, 0, bytes_in(space));
  }
  RecordTable::Id& label_record = labels_[ids.label];
  if (label_record == RecordTable::kNone) {
    body_ = chars_in(records::LabelHead{label.ttl_ms, label.session.size()});
    body_.append(label.session).append(label.salt);
    label_record = table_.add(records::kLabelKind, 0, bytes_in(body_));
  }
  hold_name(space_record);
  hold_name(label_record);

  if (space_record != RecordTable::kNone && label_record != RecordTable::kNone) {
    body_ = chars_in(
        BlockHead{block.key, block.parent, space_record, label_record, block.size, checksum});
    pieces_.clear();
    arena_.locate(block.run, block.size, pieces_);
    for (const Bytes piece : pieces_) {
      const uint64_t offset = piece.data() - arena_.memory().data();
      body_ += chars_in(records::Piece::of({Arena::footprint(piece.size()), offset}));
    }
    blocks_[ids.entry] = table_.add(records::kBlockKind, stamp_of(block.state), bytes_in(body_));
    if (blocks_[ids.entry] != RecordTable::kNone) return true;
  }
  release_name(space_record, space_record);
  release_name(label_record, label_record);
  return false;
}

void BlockRecords::update(uint32_t entry, State state) {
  const RecordTable::Id record = record_of(entry);
  if (record == RecordTable::kNone) return;
  const uint64_t old = table_.stamp(record);
  if (old != stamp_of(state) && (old & records::kPurged) == 0) {
    table_.set_stamp(record, stamp_of(state));
  }
}

void BlockRecords::mark_purged(Ids ids) {
  const RecordTable::Id record = record_of(ids.entry);
  if (record == RecordTable::kNone) return;
  mark_verified(ids.entry);
  table_.set_stamp(record, records::kPurged);
  const auto head = records::read_as<BlockHead>(table_.body_start(record));
  release_name(head.space, spaces_[ids.space]);
  release_name(head.label, labels_[ids.label]);
}

void BlockRecords::erase_purged(RecordTable::Id record) {
  if (record != RecordTable::kNone) table_.erase(record);
}

void BlockRecords::erase(Ids ids) {
  const RecordTable::Id record = record_of(ids.entry);
  if (record == RecordTable::kNone) return;
  mark_verified(ids.entry);
  blocks_[ids.entry] = RecordTable::kNone;
  const auto head = records::read_as<BlockHead>(table_.body_start(record));
  table_.erase(record);
  release_name(head.space, spaces_[ids.space]);
  release_name(head.label, labels_[ids.label]);
}

uint32_t BlockRecords::checksum(uint32_t entry) const {
  return records::read_as<BlockHead>(table_.body_start(record_of(entry))).checksum;
}

void BlockRecords::mark_verified(uint32_t entry) {
  if (!is_unverified(entry)) return;
  blocks_[entry] &= ~kUnverified;
  --unverified_;
}

void BlockRecords::adopt(const Survivor& block, Ids ids) {
  const auto head = records::read_as<BlockHead>(table_.body_start(block.record));
  blocks_[ids.entry] = block.record | kUnverified;
  spaces_[ids.space] = head.space;
  labels_[ids.label] = head.label;
  ++unverified_;
}

void BlockRecords::zero(const Block& block) {
  pieces_.clear();
  arena_.locate(block.run, block.size, pieces_);
  for (const Bytes piece : pieces_) std::ranges::fill(piece, std::byte{0});
}

void BlockRecords::discard(const Survivor& block, bool purged) {
  if (purged) {
    table_.set_stamp(block.record, records::kPurged);
    zero(block);
  }
  const auto head = records::read_as<BlockHead>(table_.body_start(block.record));
  table_.erase(block.record);
  // A name that an adopted block has mapped is held by that block, so it cannot go here.
  release_name(head.space);
  release_name(head.label);
  arena_.free(block.run, block.size);
}

void BlockRecords::raise_purge_serial(uint64_t serial) {
  if (serial <= purge_serial_) return;
  const RecordTable::Id added =
      table_.add(records::kPurgeSerialKind, 0, bytes_in(chars_in(serial)));
  if (added == RecordTable::kNone) return;  // With too low a serial, a restart only drops more.
  if (purge_serial_record_ != RecordTable::kNone) table_.erase(purge_serial_record_);
  purge_serial_record_ = added;
  purge_serial_ = serial;
}

}  // namespace ctxmem
