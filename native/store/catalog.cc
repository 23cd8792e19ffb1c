#include "store/catalog.h"

#include <algorithm>

namespace ctxmem {
namespace {

using Verdict = LeafLru::Verdict;

// Up to this share of the arena is left free so that blocks can stay in one piece.
constexpr size_t kSlackDivisor = 64;

}  // namespace

Catalog::Catalog(size_t capacity, size_t max_entries, Chains::Settings retention)
    : arena(capacity),
      index(max_entries),
      chains(std::move(retention), capacity, [this](const Rank& rank) {
        dram_.set_rank(rank);
        cold_.set_rank(rank);
      }) {}

EntryId Catalog::pin_or_create(SpaceId space, const Key& key, LabelId label) {
  EntryId id = index.find(space, key);
  if (id == kNoEntry) {
    while (index.room() == 0) {
      if (const EntryId coldest = cold_victim(); coldest != kNoEntry) {
        ++totals_.trimmed;
        drop(coldest);
      } else if (!evict_one()) {
        return kNoEntry;
      }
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
  cold_.reconsider(id);
  if (!entry.named || !(entry.resident || entry.stand_in)) return leave_dram(id);
  dram_.reconsider(id);
  if (entry.dram.spurned) shed(id);
}

void Catalog::demote(EntryId id, bool everywhere) {
  index[id].wished = false;
  if (everywhere) cold_.spurn(id);
  dram_.spurn(id);
  shed(id);
}

void Catalog::shed(EntryId id) {
  for (Entry* entry = &index[id];
       entry->dram.spurned && entry->dram.children == 0 && entry->pins == 0 && has_cold_copy(id);
       entry = &index[id]) {
    leave_dram(std::exchange(id, entry->parent));
  }
}

void Catalog::attach(EntryId id, EntryId parent) {
  Entry& entry = index[id];
  if (entry.stand_in) leave_dram(id);  // its link skipped the blocks in between
  if (!entry.ordered() && parent != kNoEntry && parent != id) {
    // Keys are arbitrary, so puts can describe a cycle, whose blocks could never be evicted.
    if (entry.has_children()) known_ = {parent, root_of(parent)};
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
  check(entry.named && !entry.stored());
  entry.run = run;
  entry.size = size;
  entry.resident = true;
  entry.stand_in = false;
  entry.promising = index[entry.parent].promising;
  entry.used_ms = now_ms;
  index.relabel(id, label);
  dram_.touch(id);
  ++totals_.blocks;
  totals_.bytes += size;
}

void Catalog::drop(EntryId id) {
  totals_.held_drops += index[id].held ? 1 : 0;
  pin(id);
  index.unname(id);
  clear_location(id);
  unpin(id);
}

bool Catalog::begin_load(EntryId id) {
  Entry& entry = index[id];
  check(entry.cold.member && !entry.resident && !entry.loading);
  const auto run = allocate(entry.size);
  if (!run) return false;
  entry.run = *run;
  entry.loading = true;
  pin(id);
  dram_.touch(id);
  return true;
}

void Catalog::end_load(EntryId id, bool filled) {
  Entry& entry = index[id];
  entry.loading = false;
  entry.resident = filled;
  entry.suspect = !filled;
  if (filled) {
    ++totals_.blocks;
    totals_.bytes += entry.size;
    dram_.touch(id);
  } else {
    arena.free(entry.run, entry.size);
  }
  unpin(id);
}

void Catalog::count_location(const Entry& entry, int sign) {
  Segment& segment = segments.at(entry.location.segment);
  segment.blocks += sign;
  segment.bytes += sign * int64_t{entry.size};
  segment.stored_bytes += sign * int64_t{entry.location.length};
}

void Catalog::set_location(EntryId id, const Location& location, uint8_t codec) {
  Entry& entry = index[id];
  if (entry.cold.member) {
    count_location(entry, -1);
  } else {
    cold_.touch(id);
  }
  entry.location = location;
  entry.codec = codec;
  entry.reused = entry.suspect = false;
  count_location(entry, 1);
}

void Catalog::clear_location(EntryId id) {
  Entry& entry = index[id];
  if (!entry.cold.member) return;
  count_location(entry, -1);
  entry.location = {};
  // Otherwise a put could find it absent while a tier is still filling it.
  if (entry.loading) index.unname(id);
  if (entry.held && !entry.resident) {
    index.unname(id);  // a hold is charged by size, which a new put could change
    ++totals_.held_drops;
  }
  cold_.erase(id);
  detach_if_unordered(id);
}

EntryId Catalog::cold_victim() {
  const auto judge = [](const Entry& entry) {
    return entry.pins == 0 && entry.cold.children == 0 ? Verdict::kGoes : Verdict::kStays;
  };
  return cold_.victim(judge, [this](const auto& ranking) { return chains.least(ranking); });
}

uint64_t Catalog::trim(uint64_t stored_bytes) {
  uint64_t freed = 0;
  for (EntryId id = kNoEntry; freed < stored_bytes && (id = cold_victim()) != kNoEntry;) {
    freed += index[id].location.length;
    ++totals_.trimmed;
    clear_location(id);
  }
  return freed;
}

bool Catalog::evict_one() {
  // A block with a cold copy breaks no prefix, so one larger than DRAM can stream through.
  const auto judge = [](const Entry& entry) {
    if (entry.pins > 0) return Verdict::kStays;
    if (entry.dram.children == 0) return Verdict::kGoes;
    return entry.cold.member ? Verdict::kLastResort : Verdict::kStays;
  };
  const EntryId id =
      dram_.victim(judge, [this](const auto& ranking) { return chains.least(ranking); });
  if (id == kNoEntry) return false;
  totals_.evicted += index[id].resident ? 1 : 0;
  leave_dram(id);
  return true;
}

void Catalog::leave_dram(EntryId id) {
  Entry& entry = index[id];
  if (entry.resident) {
    if (entry.purged) {
      std::vector<Bytes> pieces;
      arena.locate(entry.run, entry.size, pieces);
      for (const Bytes piece : pieces) std::ranges::fill(piece, std::byte{0});
    }
    arena.free(entry.run, entry.size);
    --totals_.blocks;
    totals_.bytes -= entry.size;
  }
  entry.resident = entry.stand_in = false;
  dram_.erase(id);
  detach_if_unordered(id);
}

void Catalog::detach_if_unordered(EntryId id) {
  Entry& entry = index[id];
  if (entry.ordered()) return;
  if (id == known_.of || entry.has_children()) known_ = {};
  const EntryId parent = std::exchange(entry.parent, kNoEntry);
  collect(id);
  if (parent != kNoEntry) collect(parent);
}

void Catalog::collect(EntryId id) {
  const Entry& entry = index[id];
  if (entry.pins > 0 || entry.ordered() || entry.has_children()) return;
  if (id == known_.root) known_ = {};
  index.destroy(id);
}

}  // namespace ctxmem
