#pragma once

#include <memory>

#include "dram/arena.h"
#include "dram/record_table.h"
#include "types/block.h"

namespace ctxmem {

// Describes the blocks of a persistent arena in its file, so that the next process finds them.
//
// A block's record is added once its payload is complete, and is erased before its memory is used
// again. Each namespace and each label has one record, which goes with the last block that names
// it. The caller identifies blocks, namespaces and labels by small numbers of its own, which mean
// nothing to the next process. Except where a method says otherwise, the class is not thread-safe.
class BlockRecords {
 public:
  struct Ids {
    uint32_t entry;
    uint32_t space;
    uint32_t label;
  };

  // What can change while a block is in DRAM.
  struct State {
    uint64_t used_ms = 0;
    bool has_cold_copy = false;
  };

  struct Block {
    Key key{};
    Key parent{};  // It equals `key` if the block has no parent.
    Arena::Run run{};
    uint32_t size = 0;
    State state;
  };

  // What an earlier process left.
  struct Survivors {
    struct Survivor : Block {
      RecordTable::Id record = 0;
      uint32_t space = 0;  // These two are positions in `spaces` and `labels`.
      uint32_t label = 0;
    };
    std::vector<Survivor> blocks;
    std::vector<std::string> spaces;
    std::vector<Label> labels;
    uint64_t damaged_records = 0;
  };
  using Survivor = Survivors::Survivor;

  explicit BlockRecords(Arena& arena) : arena_(arena), table_(arena.file()) {}

  // Must come first, while the arena is empty. It allocates the survivors' memory, and finishes
  // the purges that a kill interrupted. Each survivor must then be adopted or discarded.
  Survivors load();
  // The block counts as unverified from then on. All blocks with one position in `spaces` must be
  // given the same `ids.space`, and likewise for labels.
  void adopt(const Survivor& block, Ids ids);
  // Frees its memory, and zeroes it first if it is purged.
  void discard(const Survivor& block, bool purged);

  // Thread-safe. Call it before adding that many blocks, while no lock is held.
  void make_room(size_t blocks) { table_.make_room(blocks); }

  // `checksum` is checksum_of() the payload. Returns false if the file is full.
  bool add(Ids ids, const Block& block, uint32_t checksum, std::string_view space,
           const Label& label);

  // These three do nothing for a block that has no record. update() may run on several threads at
  // once, beside const methods.
  void update(uint32_t entry, State state);
  void erase(Ids ids);
  // Erases the block's names, and makes a restart zero the block instead of keeping it. When the
  // caller's number for it ends, take_purged() gives the record, which erase_purged() ends once the
  // memory is zeroed.
  void mark_purged(Ids ids);
  RecordTable::Id take_purged(uint32_t entry) { return std::exchange(blocks_[entry], 0); }
  void erase_purged(RecordTable::Id record);

  // A survivor is unverified until its payload has been compared with its checksum.
  bool is_unverified(uint32_t entry) const { return (blocks_.get(entry) & kUnverified) != 0; }
  uint32_t checksum(uint32_t entry) const;
  void mark_verified(uint32_t entry);
  // Thread-safe.
  uint64_t unverified_blocks() const { return unverified_; }

  // The serial of the latest tombstone that the blocks in this file are known to have obeyed.
  uint64_t purge_serial() const { return purge_serial_; }
  void raise_purge_serial(uint64_t serial);

 private:
  // Maps a small number to a record. It grows a piece at a time, and only where it is used.
  class RecordMap {
   public:
    RecordTable::Id get(uint32_t number) const {
      const size_t chunk = number / kChunk;
      return chunk < chunks_.size() && chunks_[chunk] ? chunks_[chunk][number % kChunk] : 0;
    }
    RecordTable::Id& operator[](uint32_t number);

   private:
    static constexpr size_t kChunk = 16384;
    std::vector<std::unique_ptr<RecordTable::Id[]>> chunks_;
  };
  class Loader;

  static constexpr RecordTable::Id kUnverified = RecordTable::Id{1} << 31;

  RecordTable::Id record_of(uint32_t entry) const { return blocks_.get(entry) & ~kUnverified; }
  void zero(const Block& block);
  void hold_name(RecordTable::Id name);
  bool release_name(RecordTable::Id name);
  void release_name(RecordTable::Id name, RecordTable::Id& mapped);

  Arena& arena_;
  RecordTable table_;
  RecordMap blocks_;
  RecordMap spaces_;
  RecordMap labels_;
  std::atomic<uint64_t> unverified_ = 0;
  uint64_t purge_serial_ = 0;
  RecordTable::Id purge_serial_record_ = RecordTable::kNone;
  // add() reuses these two, so that it allocates nothing.
  std::vector<Bytes> pieces_;
  std::string body_;
};

}  // namespace ctxmem
