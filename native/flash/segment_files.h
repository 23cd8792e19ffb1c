#pragma once

#include <list>
#include <optional>
#include <unordered_map>

#include "flash/cipher.h"
#include "flash/source.h"
#include "index/entry.h"

namespace ctxmem::flash {

// Where each segment lies and what its keys are, and the files that were read last, which stay
// open. Thread-safe. No file is opened or closed under its lock, since a drive may hang.
class SegmentFiles {
 public:
  static constexpr size_t kMaxOpen = 256;

  struct Segment {
    uint64_t serial = 0;
    SegmentKey key;
    std::shared_ptr<Source> source;
  };

  // Adds a segment, or moves it to another source.
  void set(SegmentId id, Segment segment);
  void remove(SegmentId id);
  std::optional<Segment> find(SegmentId id);

  // `segment` is what find() has returned. Throws what its source does.
  std::shared_ptr<File> open(SegmentId id, const Segment& segment);
  // Closes the source's files that have not been read for that long. An open file would keep its
  // drive from being unmounted.
  void close_idle(const Source& source, Millis idle);

 private:
  struct OpenFile {
    SegmentId id;
    const Source* source;
    std::shared_ptr<File> file;
    Steady::time_point used;
  };
  using OpenFiles = std::list<OpenFile>;

  void unlist(SegmentId id, OpenFiles& to_close) REQUIRES(mutex_);

  Mutex mutex_;
  std::unordered_map<SegmentId, Segment> segments_ GUARDED_BY(mutex_);
  OpenFiles open_ GUARDED_BY(mutex_);  // least recently used first
  std::unordered_map<SegmentId, OpenFiles::iterator> open_by_id_ GUARDED_BY(mutex_);
};

}  // namespace ctxmem::flash
