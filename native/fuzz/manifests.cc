// The index, given any rows of a flash manifest: chains that loop, copies, sizes past the arena.
#include "fuzz/inventor.h"
#include "store/store.h"

using namespace ctxmem;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Inventor input(data, size);
  uint64_t now_ms = 0;
  Store store({.capacity = 4 * size_t{kFuzzBlock}, .max_blocks = 24}, [&] { return ++now_ms; });
  TierPort& port = store.tier_port();
  port.enable();
  const std::array<SegmentId, 2> segments{1, 2};
  for (const SegmentId id : segments) port.add_segment(id, id, Tier::kFlash);
  const std::vector<Origin> origins{{"a", {}}, {"a", {"s", "", 20}}, {"b", {"s", "", 0}}};

  while (input.remaining_bytes() > 0) {
    std::vector<Row> rows(input.below(8));
    std::vector<Key> keys;
    for (Row& row : rows) {
      input(row.key, row.parent, row.has_parent, row.used_ms, row.offset, row.length, row.size,
            row.origin, row.codec);
      keys.push_back(row.key);
    }
    const SegmentId segment = segments.at(input.below(2));
    port.adopt(segment, {origins, rows});
    port.survey(segment, {origins, rows});
    store.lookup("a", keys);
    store.lineage("a", keys, 0, 64);
    store.placement_info("a", keys);
    if (input.seldom()) port.trim(input.any<uint32_t>());
    if (input.seldom()) port.relocate(segment, {origins, rows}, 0, {});
    if (input.seldom())
      port.purge({"s", std::nullopt, std::set<std::string, std::less<>>{"a", "b"}});
  }
  port.remove_segments(segments);
  const Store::Counters left = store.counters();
  check(left.at("blocks") == 0 && left.at("bytes") == 0);
  return 0;
}
