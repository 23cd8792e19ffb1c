#include "store/catalog.h"

namespace ctxmem {
namespace {

// Up to this share of the arena is left free so that blocks can stay in one piece.
constexpr size_t kSlackDivisor = 64;

}  // namespace

EntryId Catalog::pin_or_create(SpaceId space, const Key& key, LabelId label) {
  EntryId id = index.find(space, key);
  if (id == kNoEntry) {
    while (index.room() == 0) {
      if (!evict_one()) return kNoEntry;
    }
    id = index.create(space, key, label);
  }
  pin(id);
  return id;
}

void Catalog::pin(EntryId id) {
  ++index[id].pins;
  ++totals_.pins;
}

void Catalog::unpin(EntryId id) {
  Entry& entry = index[id];
  check(entry.pins > 0);
  --totals_.pins;
  if (--entry.pins > 0) return;
  if (entry.stored() || (entry.named && entry.stand_in)) return dram_.reconsider(id);
  leave_dram(id);
}

void Catalog::attach(EntryId id, EntryId parent) {
  Entry& entry = index[id];
  if (entry.stand_in) leave_dram(id);  // its link skipped the blocks in between
  if (!entry.dram.member && parent != kNoEntry && parent != id) {
    // Keys are arbitrary, so puts can describe a cycle, whose blocks could never be evicted.
    if (entry.dram.children > 0) known_ = {parent, root_of(parent)};
    if (known_.root != id) entry.parent = parent;
  }
  if (entry.parent != kNoEntry && entry.parent == known_.of) known_.of = id;
  dram_.touch(id);
}

EntryId Catalog::root_of(EntryId id) const {
  if (id == known_.of) return known_.root;
  while (index[id].parent != kNoEntry) id = index[id].parent;
  return id;
}

std::optional<Arena::Run> Catalog::allocate(size_t size) {
  const size_t needed = Arena::footprint(size);
  do {
    if (const auto run = arena.allocate_whole(size)) return run;
  } while (arena.free_bytes() < needed + arena.capacity() / kSlackDivisor && evict_one());
  if (arena.free_bytes() < needed) return std::nullopt;
  return arena.allocate_pieces(size);
}

void Catalog::fill(EntryId id, Arena::Run run, uint32_t size, LabelId label, uint64_t now_ms) {
  Entry& entry = index[id];
  check(entry.named && !entry.resident);
  entry.run = run;
  entry.size = size;
  entry.resident = true;
  entry.stand_in = false;
  entry.used_ms = now_ms;
  index.relabel(id, label);
  dram_.touch(id);
  ++totals_.blocks;
  totals_.bytes += size;
}

void Catalog::drop(EntryId id) {
  if (index[id].pins > 0) return index.unname(id);
  leave_dram(id);
}

bool Catalog::evict_one() {
  const EntryId id =
      dram_.victim([](const Entry& entry) { return entry.pins == 0 && entry.dram.children == 0; });
  if (id == kNoEntry) return false;
  totals_.evicted += index[id].resident ? 1 : 0;
  leave_dram(id);
  return true;
}

void Catalog::leave_dram(EntryId id) {
  Entry& entry = index[id];
  if (entry.resident) {
    arena.free(entry.run, entry.size);
    --totals_.blocks;
    totals_.bytes -= entry.size;
  }
  entry.resident = entry.stand_in = false;
  dram_.erase(id);
  if (id == known_.of || entry.dram.children > 0) known_ = {};
  const EntryId parent = std::exchange(entry.parent, kNoEntry);
  collect(id);
  if (parent != kNoEntry) collect(parent);
}

void Catalog::collect(EntryId id) {
  const Entry& entry = index[id];
  if (entry.pins > 0 || entry.dram.member || entry.dram.children > 0) return;
  if (id == known_.root) known_ = {};
  index.destroy(id);
}

}  // namespace ctxmem
