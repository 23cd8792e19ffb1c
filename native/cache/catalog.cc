#include "cache/catalog.h"

#include <algorithm>

namespace ctxmem {
namespace {

// Up to this share of the arena is left free so that blocks can stay in one piece.
constexpr size_t kSlackDivisor = 64;

}  // namespace

Catalog::Catalog(size_t capacity, size_t max_entries, uint64_t max_name_bytes,
                 Chains::Settings retention, Tenants::NameIn tenant_of, size_t ghost_entries)
    : arena(capacity),
      tenants(std::move(tenant_of), capacity),
      index(max_entries),
      chains(
          std::move(retention), capacity,
          [this](const Rank& rank) {
            dram_.set_rank(rank);
            cold_.set_rank(rank);
          },
          [this](std::string_view space) { return tenants.of_space(space); }),
      ghosts(ghost_entries),
      max_name_bytes_(max_name_bytes) {}

EntryId Catalog::pin_or_create(TenantId tenant, SpaceId space, const Key& key, LabelId label) {
  EntryId id = index.find(space, key);
  if (id == kNoEntry) {
    while (index.room() == 0) {
      if (!free_an_entry(tenant, &Usage::entries)) return kNoEntry;
    }
    id = index.create(space, key, label);
    index[id].tenant = tenant;
    ++tenants[tenant].entries;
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
  if (entry.dram.demoted) shed(id);
}

void Catalog::demote(EntryId id, bool everywhere) {
  index[id].prefetch_queued = false;
  if (everywhere) cold_.demote(id);
  dram_.demote(id);
  shed(id);
}

void Catalog::shed(EntryId id) {
  for (Entry* entry = &index[id];
       entry->dram.demoted && entry->dram.children == 0 && entry->pins == 0 && has_cold_copy(id);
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

std::optional<Arena::Run> Catalog::allocate(TenantId tenant, size_t size) {
  const size_t needed = Arena::footprint(size);
  do {
    if (const auto run = arena.allocate_whole(size)) return run;
  } while (arena.free_bytes() < needed + arena.capacity() / kSlackDivisor && evict_one(tenant));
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
  charge(id, 1);
}

void Catalog::charge(EntryId id, int sign) {
  const Entry& entry = index[id];
  if (!entry.resident && !entry.cold.member) return;
  Account& owner = account(id);
  const int64_t bytes = sign * int64_t{entry.size};
  owner.blocks += sign;
  owner.bytes += bytes;
  owner.dram_blocks += entry.resident ? sign : 0;
  owner.dram_bytes += entry.resident ? bytes : 0;
  if (entry.resident) owner.dram_footprint += sign * Arena::footprint(entry.size);
  if (entry.cold.member) owner.cold_footprint += sign * (entry.size + cold_overhead_of(entry));
}

void Catalog::remember_ghost(EntryId id, LookupOutcome why) {
  const Entry& entry = index[id];
  if (entry.stored()) ghosts.note(ghosts.stamp_of(index.spaces[entry.space]), entry.key, why);
}

void Catalog::drop(EntryId id, LookupOutcome why) {
  remember_ghost(id, why);
  totals_.held_drops += index[id].held ? 1 : 0;
  pin(id);
  index.unname(id);
  clear_location(id, why);
  unpin(id);
}

bool Catalog::begin_load(EntryId id) {
  Entry& entry = index[id];
  check(entry.cold.member && !entry.resident && !entry.loading);
  const auto run = allocate(entry.tenant, entry.size);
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
  charge(id, -1);
  entry.resident = filled;
  charge(id, 1);
  entry.suspect = !filled;
  if (filled) {
    dram_.touch(id);
  } else {
    arena.free(entry.run, entry.size);
    settle_prefetch(id, false);
  }
  unpin(id);
}

void Catalog::settle_prefetch(EntryId id, bool used) {
  if (!index[id].prefetched) return;
  index[id].prefetched = false;
  ++(used ? totals_.prefetches_used : totals_.prefetches_wasted);
}

void Catalog::count_location(const Entry& entry, int sign) {
  Segment& segment = segments.at(entry.location.segment);
  segment.blocks += sign;
  segment.bytes += sign * int64_t{entry.size};
  segment.stored_bytes += sign * int64_t{entry.location.length};
  segment.overhead += sign * cold_overhead_of(entry);
}

void Catalog::set_location(EntryId id, const Location& location, uint8_t codec) {
  Entry& entry = index[id];
  if (entry.cold.member) {
    count_location(entry, -1);
  } else {
    charge(id, -1);
    cold_.touch(id);
    charge(id, 1);
  }
  entry.location = location;
  entry.codec = codec;
  entry.reused = entry.suspect = false;
  count_location(entry, 1);
}

void Catalog::clear_location(EntryId id, LookupOutcome why) {
  Entry& entry = index[id];
  if (!entry.cold.member) return;
  if (!entry.resident) remember_ghost(id, why);
  count_location(entry, -1);
  entry.location = {};
  // Otherwise a put could find it absent while a tier is still filling it.
  if (entry.loading) index.unname(id);
  if (entry.held && !entry.resident) {
    index.unname(id);  // a hold is charged by size, which a new put could change
    ++totals_.held_drops;
  }
  charge(id, -1);
  cold_.erase(id);
  charge(id, 1);
  detach_if_unordered(id);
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
    settle_prefetch(id, false);
  }
  charge(id, -1);
  entry.resident = entry.stand_in = false;
  charge(id, 1);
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
  --account(id).entries;
  index.destroy(id);
}

}  // namespace ctxmem
