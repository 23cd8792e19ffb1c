// Where segments are read from. Tests and object stores have sources of their own.
#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "base/mutex.h"
#include "base/system.h"

namespace ctxmem::flash {

// Thread-safe. Calls throw if the tier fails.
class File {
 public:
  virtual ~File() = default;
  // It may return fewer bytes than `into` holds. It returns 0 only at the end of the file.
  virtual size_t read(Bytes into, uint64_t offset) = 0;
  // The descriptor by which io_uring may do the same, or -1.
  virtual int descriptor() const { return -1; }
};

// The files of one volume. Thread-safe.
class Source {
 public:
  // The right to have reads in flight on a source. Their number is limited, or one hung drive would
  // tie up every reader thread.
  class ReadPermit {
   public:
    // Throws std::system_error, and makes the source unreadable, if no permit is free in time.
    explicit ReadPermit(Source& source);
    ReadPermit(const ReadPermit&) = delete;
    ReadPermit& operator=(const ReadPermit&) = delete;
    ~ReadPermit();

   private:
    Source& source_;
  };

  explicit Source(size_t max_readers) : free_permits_(max_readers) {}
  virtual ~Source() = default;

  virtual std::unique_ptr<File> open(const std::string& name) = 0;
  // Whether its files have descriptors, so that reads are aligned and many can be in flight.
  virtual bool is_local() const { return false; }

  // While it is false, loads from this source fail at once.
  std::atomic<bool> readable = false;
  std::atomic<uint64_t> bytes_read = 0;

 private:
  Mutex mutex_;
  CondVar turn_ended_;
  size_t free_permits_ GUARDED_BY(mutex_);
};

// Reads with direct I/O where the file system allows it. Failures are std::system_error.
class DirectorySource final : public Source {
 public:
  DirectorySource(std::string path, size_t max_readers)
      : Source(max_readers), path_(std::move(path)) {}
  std::unique_ptr<File> open(const std::string& name) override;
  bool is_local() const override { return true; }

 private:
  std::string path_;
};

}  // namespace ctxmem::flash
