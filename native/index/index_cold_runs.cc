// How the Index keeps cold copies in runs.
#include "index/index.h"

namespace ctxmem {

// Returns 0 if the entry must start a run.
uint32_t Index::run_to_join(const Entry& entry, const ColdCopy& copy) const {
  const Names::LabelRecord& label = names.record(entry.owner_);
  // A walk relies on entries keeping their order in the label's list.
  if (label.walks > 0) return 0;
  uint32_t run = label.open_run;
  if (entry.parent() != kNoEntry) {
    const Entry& parent = entries_[entry.parent()];
    run = run_of(parent).last == entry.parent() ? parent.owner_ : 0;
  }
  return run != 0 && runs_[run].admits(entry.owner_, details(entry).size, copy) ? run : 0;
}

void Index::set_cold_copy(EntryId id, const ColdCopy& copy) {
  Entry& entry = entries_[id];
  debug_check(!entry.has_location());
  EntryDetails& own = expand(id);
  const LabelId label = entry.owner_;
  uint32_t run_id = run_to_join(entry, copy);
  if (run_id == 0) {
    run_id = names.record(label).open_run = runs_.add();
    runs_[run_id] = ColdRun::starting_with(label, own.size, copy);
    link_after(label, id, kRunNode | run_id);
  }
  unlink(label, id);
  ColdRun& run = runs_[run_id];
  if (entry.parent() == kNoEntry) {
    entry.previous_ = run.last;
    entry.parentless_in_run_ = true;
  }
  run.last = id;
  ++run.members;
  const uint64_t place = run.place_of(copy.location);
  own.place = static_cast<uint32_t>(place);
  entry.used.set_spare(static_cast<uint16_t>(place >> 32));
  entry.owner_ = run_id;
  entry.word_ |= Entry::kLocated;
}

// Returns whether the entry was the first member. The link of a first member is never followed, so
// it may lead anywhere.
bool Index::leave_run(EntryId id) {
  const Entry& entry = entries_[id];
  const uint32_t run_id = entry.owner_;
  ColdRun& run = runs_[run_id];
  --run.members;
  if (run.last == id) {
    run.last = entry.previous_;
    return run.members == 0;
  }
  // Reclaim moves a chain from its head on, which this spares the walk.
  if (entry.parent() != kNoEntry && &run_of(entries_[entry.parent()]) != &run) return true;

  EntryId next = run.last;
  uint8_t behind = 1;
  for (; entries_[next].previous_ != id; ++behind) next = entries_[next].previous_;
  debug_check(behind <= run.members);
  if (behind == run.members) return true;
  if (entries_[next].parentless_in_run_) {
    entries_[next].previous_ = entry.previous_;
    return false;
  }
  // The next member must go on naming its parent, so it becomes the first of another run.
  const uint32_t rest_id = runs_.add();
  ColdRun& rest = runs_[rest_id] = run;
  rest.members = behind;
  for (EntryId at = rest.last; at != id; at = entries_[at].previous_) entries_[at].owner_ = rest_id;
  link_after(run.label, kRunNode | run_id, kRunNode | rest_id);
  run.members -= behind;
  run.last = entry.previous_;
  return false;
}

void Index::clear_cold_copy(EntryId id) {
  Entry& entry = entries_[id];
  debug_check(entry.has_location());
  const uint32_t run_id = entry.owner_;
  const ColdRun& run = runs_[run_id];
  expand(id).size = run.size;
  const bool was_first = leave_run(id);
  entry.previous_ = entry.parent();
  entry.parentless_in_run_ = false;
  entry.owner_ = run.label;
  entry.word_ &= ~Entry::kLocated;
  link_after(run.label, was_first ? run.links.earlier : kRunNode | run_id, id);
  if (run.members > 0) return;
  if (uint32_t& open = names.record(run.label).open_run; open == run_id) open = 0;
  unlink(run.label, kRunNode | run_id);
  runs_.remove(run_id);
}

}  // namespace ctxmem
