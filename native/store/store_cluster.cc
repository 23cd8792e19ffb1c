// What the Store tells a client that chooses between nodes, or copies a chain to another.
#include "store/store.h"

namespace ctxmem {
namespace {

constexpr EntryId kEntriesPerScanPage = 16384;
constexpr uint32_t kMostAncestorsCounted = 16384;  // under one hold of the lock

}  // namespace

Found Store::find(std::string_view space, Keys keys, Intent intent) {
  Found found{presence(space, keys, intent == Intent::kUse ? Query::kStriped : Query::kPeek)};
  const auto& outcomes = found.outcomes;
  const size_t end =
      std::find_if(outcomes.rbegin(), outcomes.rend(), is_hit).base() - outcomes.begin();
  if (intent == Intent::kPrefetch) prefetch(space, keys.first(end));

  const size_t last = std::max<size_t>(end, 1) - 1;
  const PlacementInfo info =
      placement_info(space, keys.subspan(last, std::min(keys.size(), end + 1) - last));
  if (end < keys.size() && info.statuses.back() != Status::kMissing) found.awaited = end;
  std::tie(found.branches, found.prefix_bytes, found.used, found.room, found.open) =
      std::tie(info.branches, info.prefix_bytes, info.used, info.room, info.open);
  if (end == 0) return found;

  const ReadLock lock(core_.lock);
  const Index& index = catalog_.index;
  if (const Entry& entry = index[index.find(space, keys[last])]; entry.stored()) {
    found.salt = index.label_of(entry).salt;
  }
  for (EntryId id = index[index.find(space, keys[0])].parent();
       index[id].stored() && found.ancestors < kMostAncestorsCounted; id = index[id].parent()) {
    ++found.ancestors;
  }
  return found;
}

PlacementInfo Store::placement_info(std::string_view space, Keys keys) {
  PlacementInfo info;
  info.statuses = peek(space, keys);
  {
    ReadLock lock(core_.lock);
    const Index& index = catalog_.index;
    std::optional<size_t> deepest;
    UseBatch none(catalog_);
    find_each(lock, none, space, keys, [&](size_t i, EntryId id) READS_INDEX {
      // A block whose put has finished since the peek counts as awaited too.
      const bool awaited = index.details(id).in_dram_order &&
                           (index.details(id).pins.count() > 0 || index[id].resident());
      if (info.statuses[i] != Status::kOk && awaited) info.statuses[i] = Status::kWanted;
      if (info.statuses[i] != Status::kMissing) deepest = i;
      return true;
    });
    const EntryId last = deepest ? index.find(space, keys[*deepest]) : kNoEntry;
    info.branches = std::max(index.children(index[last], Order::kDram),
                             index.children(index[last], Order::kCold));
    // The sum is only an estimate, so the walk ends early if its entry goes while it yields.
    for (EntryRef at(index, last); info.branches > 0 && at.id != kNoEntry && at.is_same_key(index);
         lock.yield()) {
      info.prefix_bytes += index.size_of(at.id);
      at = {index, index[at.id].parent()};
    }
  }
  const PolicyLock lock(core_.lock);
  const Account& account = account_of(space);
  info.used = account.bytes + account.reserved_bytes;
  info.room = account.allowance.room;
  info.open = open_;
  return info;
}

std::vector<BlockRun> Store::lineage(std::string_view space, Keys keys, size_t first, size_t most) {
  ReadLock lock(core_.lock);
  const Index& index = catalog_.index;
  std::vector<EntryId> ids;
  for (const EntryRef& block : with_ancestors(lock, space, keys)) {
    if (block.is_still_stored(index)) ids.push_back(block.id);
  }
  std::vector<BlockRun> runs;
  for (size_t i = first; i < std::min(ids.size(), first + most); ++i) {
    const Entry& entry = index[ids[i]];
    const bool chain = entry.parent() != kNoEntry || index.has_children(entry);
    const bool goes_on = i > first && index.label_id(index[ids[i - 1]]) == index.label_id(entry) &&
                         (chain ? entry.parent() == ids[i - 1] : !runs.back().chain);
    if (!goes_on) {
      runs.push_back({index.label_of(entry), chain, {}, {}, {}});
      if (entry.parent() != kNoEntry) runs.back().parent = {index[entry.parent()].key};
    }
    runs.back().keys.push_back(entry.key);
    runs.back().sizes.push_back(index.size_of(entry));
  }
  return runs;
}

Store::ScanPage Store::scan_page(EntryId from, bool leaves_only) {
  const uint64_t now = core_.clock();
  ReadLock lock(core_.lock);
  const Index& index = catalog_.index;
  const EntryId end = std::min(index.end(), from + kEntriesPerScanPage);
  ScanPage page{{}, end < index.end() ? end : kNoEntry};
  for (EntryId id = std::max<EntryId>(from, 1); id < end; ++id) {
    lock.yield();
    const Entry& entry = index[id];
    if (!catalog_.is_available(entry, now) || (leaves_only && index.has_children(entry))) continue;
    ScanPage::Members& members = page.by_space[index.space_of(entry)];
    (entry.parent() == kNoEntry ? members.roots : members.others).push_back(entry.key);
  }
  return page;
}

}  // namespace ctxmem
