#include "routing/directory.h"

namespace ctxmem {

Directory::Directory(size_t entries)
    : memory_(Mapping::on_demand(std::max(sizeof(Bucket), entries * sizeof(Slot)))),
      buckets_(reinterpret_cast<Bucket*>(memory_.data()), memory_.size() / sizeof(Bucket)) {}

uint64_t Directory::hash_of(std::string_view text) const { return hash_text(text, seeds_[0]); }

uint64_t Directory::name_of(uint64_t space, Mark mark) const {
  return std::max<uint64_t>(
      1, fold_multiply(fold_multiply(mark ^ seeds_[1], kGoldenRatio) ^ space, kGoldenRatio));
}

std::optional<Directory::Nodes> Directory::read(uint64_t name) {
  const size_t bucket = name % buckets_.size();
  Shard& shard = shards_[bucket % shards_.size()];
  const MutexLock lock(shard.mutex);
  const auto slot = std::ranges::find(buckets_[bucket], name, &Slot::name);
  if (slot == buckets_[bucket].end()) return std::nullopt;
  slot->used = ++shard.clock;
  return slot->nodes;
}

void Directory::write(uint64_t name, uint32_t tenant, const Nodes& nodes) {
  Bucket& bucket = buckets_[name % buckets_.size()];
  Shard& shard = shards_[name % buckets_.size() % shards_.size()];
  const MutexLock lock(shard.mutex);
  const uint32_t now = ++shard.clock;
  Slot& victim = *std::ranges::max_element(bucket, {}, [&](const Slot& slot) {
    const auto taken = std::ranges::count(bucket, slot.tenant, &Slot::tenant);
    return std::tuple(slot.name == name, slot.name == 0, taken + (slot.tenant == tenant ? 1 : 0),
                      now - slot.used);
  });
  victim = {name, tenant, now, nodes};
}

Holders Directory::resolve(std::string_view space, std::string_view tenant,
                           std::span<const Mark> marks, std::span<const uint16_t> tips) {
  const uint64_t space_hash = hash_of(space);
  for (size_t at = 0; at < marks.size(); ++at) {
    const auto nodes = read(name_of(space_hash, marks[at]));
    if (!nodes) continue;
    for (const uint16_t tip : tips) {
      if (tip >= at || at + 1 == marks.size()) continue;
      write(name_of(space_hash, marks[tip]), static_cast<uint32_t>(hash_of(tenant)), *nodes);
    }
    return {static_cast<uint16_t>(at), {nodes->begin(), std::ranges::find(*nodes, 0)}};
  }
  return {};
}

void Directory::advertise(std::string_view space, std::string_view tenant,
                          std::span<const Mark> marks, std::span<const NodeTag> nodes) {
  Nodes listed{};
  std::ranges::copy(nodes.first(std::min(nodes.size(), listed.size())), listed.begin());
  const uint64_t space_hash = hash_of(space);
  for (const Mark mark : marks) {
    write(name_of(space_hash, mark), static_cast<uint32_t>(hash_of(tenant)), listed);
  }
}

}  // namespace ctxmem
