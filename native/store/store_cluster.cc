// What the Store tells a client that chooses between nodes, or copies a chain to another.
#include "store/store.h"

namespace ctxmem {

PlacementInfo Store::placement_info(std::string_view space, Keys keys) {
  const Lock lock(mutex_);
  const uint64_t now = clock_();
  const Index& index = catalog_.index;
  PlacementInfo info;
  EntryId last = kNoEntry;
  for (const EntryId id : find_all(space, keys)) {
    const bool stored = catalog_.available(id, now);
    const bool awaited = index[id].named && index[id].dram.member && index[id].pins > 0;
    info.statuses.push_back(stored ? Status::kOk : awaited ? Status::kWanted : Status::kMissing);
    if (stored || awaited) last = id;
  }
  info.branches = std::max<uint32_t>(index[last].dram.children, index[last].cold.children);
  for (EntryId id = last; info.branches > 0 && id != kNoEntry; id = index[id].parent) {
    info.prefix_bytes += index[id].size;
  }
  const Account& account = account_of(space);
  info.used = account.bytes + account.reserved_bytes;
  info.room = account.allowance.room;
  info.open = open_;
  return info;
}

std::vector<BlockRun> Store::lineage(std::string_view space, Keys keys, size_t first, size_t most) {
  const Lock lock(mutex_);
  const Index& index = catalog_.index;
  const std::vector<EntryId> ids = with_ancestors(find_all(space, keys), clock_());
  std::vector<BlockRun> block_runs;
  for (size_t i = first; i < std::min(ids.size(), first + most); ++i) {
    const Entry& entry = index[ids[i]];
    const bool chain = entry.parent != kNoEntry || entry.has_children();
    const bool goes_on = i > first && index[ids[i - 1]].label == entry.label &&
                         (chain ? entry.parent == ids[i - 1] : !block_runs.back().chain);
    if (!goes_on) {
      block_runs.push_back({index.labels[entry.label], chain, {}, {}, {}});
      if (entry.parent != kNoEntry) block_runs.back().parent = {index[entry.parent].key};
    }
    block_runs.back().keys.push_back(entry.key);
    block_runs.back().sizes.push_back(entry.size);
  }
  return block_runs;
}

void Store::set_open(bool open) {
  const Lock lock(mutex_);
  open_ = open;
}

Store::ScanPage Store::scan_page(EntryId from, bool leaves_only) {
  const Lock lock(mutex_);
  const uint64_t now = clock_();
  const Index& index = catalog_.index;
  const EntryId end = std::min(index.end(), from + kScanStride);
  ScanPage page{{}, end < index.end() ? end : kNoEntry};
  for (EntryId id = std::max<EntryId>(from, 1); id < end; ++id) {
    if (!catalog_.available(id, now) || (leaves_only && index[id].has_children())) continue;
    ScanPage::Members& members = page.by_space[index.spaces[index[id].space]];
    (index[id].parent == kNoEntry ? members.roots : members.others).push_back(index[id].key);
  }
  return page;
}

}  // namespace ctxmem
