#include "flash/segment_files.h"

#include "flash/format.h"

namespace ctxmem::flash {

// Callers declare `to_close` before their lock, so that the files close after it has gone.
void SegmentFiles::unlist(SegmentId id, OpenFiles& to_close) {
  const auto found = open_by_id_.extract(id);
  if (found) to_close.splice(to_close.end(), open_, found.mapped());
}

void SegmentFiles::set(SegmentId id, Segment segment) {
  OpenFiles to_close;
  const MutexLock lock(mutex_);
  unlist(id, to_close);
  std::swap(segments_[id], segment);
}

void SegmentFiles::remove(SegmentId id) {
  OpenFiles to_close;
  Segment removed;
  const MutexLock lock(mutex_);
  unlist(id, to_close);
  if (const auto found = segments_.extract(id)) removed = std::move(found.mapped());
}

std::optional<SegmentFiles::Segment> SegmentFiles::find(SegmentId id) {
  const MutexLock lock(mutex_);
  const auto found = segments_.find(id);
  return found == segments_.end() ? std::nullopt : std::optional(found->second);
}

std::shared_ptr<File> SegmentFiles::open(SegmentId id, const Segment& segment) {
  const auto is_current = [&]() REQUIRES(mutex_) {
    const auto found = segments_.find(id);
    return found != segments_.end() && found->second.serial == segment.serial &&
           found->second.source == segment.source;
  };
  {
    const MutexLock lock(mutex_);
    if (const auto found = open_by_id_.find(id); found != open_by_id_.end() && is_current()) {
      open_.splice(open_.end(), open_, found->second);
      found->second->used = Steady::now();
      return found->second->file;
    }
  }
  std::shared_ptr<File> file = segment.source->open(segment_name(segment.serial));
  OpenFiles to_close;
  const MutexLock lock(mutex_);
  // The file of a segment that has been deleted meanwhile must close, or its bytes would stay.
  if (!is_current()) return file;
  unlist(id, to_close);
  if (open_.size() == kMaxOpen) unlist(open_.front().id, to_close);
  open_by_id_[id] = open_.insert(open_.end(), {id, segment.source.get(), file, Steady::now()});
  return file;
}

void SegmentFiles::close_idle(const Source& source, Millis idle) {
  OpenFiles to_close;
  const MutexLock lock(mutex_);
  const auto latest = Steady::now() - idle;
  for (auto next = open_.begin(); next != open_.end() && next->used <= latest;) {
    const OpenFile& file = *next++;
    if (file.source == &source) unlist(file.id, to_close);
  }
}

}  // namespace ctxmem::flash
