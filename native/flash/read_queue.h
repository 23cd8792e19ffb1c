#pragma once

#include <exception>
#include <functional>

#include "flash/source.h"

namespace ctxmem::flash {

struct Read {
  std::shared_ptr<File> file;
  uint64_t offset = 0;
  Bytes into;
  size_t needed = 0;  // the rest of `into` only aligns the read

  size_t got = 0;  // less than `needed` if the file ends sooner, or if there is an error
  std::exception_ptr error{};
};

// One thread's reads. With io_uring they are all in flight at once. Where the kernel or a container
// forbids that, or liburing is missing, they are done one after another.
class ReadQueue {
 public:
  static constexpr size_t kDepth = 128;

  // Why io_uring cannot be used, or nothing if it can.
  static std::string io_uring_problem();

  explicit ReadQueue(bool may_use_io_uring = true);
  ReadQueue(const ReadQueue&) = delete;
  ReadQueue& operator=(const ReadQueue&) = delete;
  ~ReadQueue();

  // Does up to kDepth reads, and calls done(i) as each one ends. None is in flight once it returns
  // or throws.
  void run(std::span<Read> reads, const std::function<void(size_t)>& done);

 private:
  class Ring;

  bool may_open_ring_;  // it is opened on first use, and tried only once
  std::unique_ptr<Ring> ring_;
};

}  // namespace ctxmem::flash
