// Keeps the DRAM file's records in step with the Catalog's entries.
#include "cache/catalog.h"

namespace ctxmem {

BlockRecords::Ids Catalog::record_ids(EntryId id) const {
  return {id, index.space_id(index[id]), index.label_id(index[id])};
}

void Catalog::record(EntryId id, uint32_t checksum) {
  const Entry& entry = index[id];
  debug_check(entry.named());
  const Key& parent = entry.parent() != kNoEntry ? index[entry.parent()].key : entry.key;
  const BlockRecords::Block block{entry.key,
                                  parent,
                                  index.details(entry).run,
                                  index.size_of(entry),
                                  {entry.used.ms(), entry.has_location()}};
  if (!records->add(record_ids(id), block, checksum, index.space_of(entry),
                    index.label_of(entry))) {
    ++totals.unrecorded;
  }
}

void Catalog::update_record(EntryId id) const {
  const Entry& entry = index[id];
  if (!records || !entry.resident()) return;
  records->update(id, {entry.used.ms(), entry.has_location() || index.details(entry).expects_row});
}

void Catalog::restore(EntryId id, EntryId parent, const BlockRecords::Survivor& block,
                      LabelId label) {
  Entry& entry = index[id];
  check(entry.named() && !entry.resident() && !index.details(entry).loading);
  // Any other cold copy under this key may hold the bytes of another put.
  if (!block.state.has_cold_copy || index.size_of(entry) != block.size ||
      index.label_id(entry) != label) {
    clear_location(id, LookupOutcome::kEvicted);
  }
  attach(id, parent);
  if (entry.has_location()) {
    charge(id, -1);
    index.expand(id).run = block.run;
    index.set_resident(id, true);
    entry.used.set_ms(std::max(entry.used.ms(), block.state.used_ms));
    charge(id, 1);
  } else {
    fill(id, block.run, block.size, label, block.state.used_ms);
  }
  index.expand(id).expects_row = block.state.has_cold_copy;
  records->adopt(block, record_ids(id));
}

void Catalog::discard_damaged(EntryId id) {
  ++totals.damaged_in_dram;
  const bool keeps_cold_copy = index[id].has_location() && index.details(id).pins.count() == 0;
  keeps_cold_copy ? leave_dram(id) : drop(id, LookupOutcome::kCorrupt);
}

}  // namespace ctxmem
