#include "flash/read_queue.h"

#include <algorithm>
#include <cstring>
#include <system_error>

#include "base/check.h"
#include "base/shared_library.h"

#ifdef CTXMEM_HAS_LIBURING
#include <liburing.h>
#endif

namespace ctxmem::flash {
namespace {

struct Completion {
  size_t number;
  int result;  // the bytes read, or an error number with a minus sign
};

// A short read is no damage, so it is carried on until the file ends.
void read_rest(Read& read) {
  try {
    while (!read.error && read.got < read.needed) {
      const size_t more = read.file->read(read.into.subspan(read.got), read.offset + read.got);
      if (more == 0) break;
      read.got += more;
    }
  } catch (const std::exception&) {
    read.error = std::current_exception();
  }
}

// Errors that concern the ring or direct I/O, and not the drive, are left to a plain read.
void note_result(Read& read, int result) {
  constexpr std::array kNotOfTheDrive{EAGAIN, ECANCELED, EINTR, EINVAL, ENOMEM, EOPNOTSUPP};
  read.got = std::max(result, 0);
  if (result < 0 && std::ranges::count(kNotOfTheDrive, -result) == 0) {
    read.error = std::make_exception_ptr(std::system_error(-result, std::generic_category()));
  }
}

}  // namespace

#ifdef CTXMEM_HAS_LIBURING

class ReadQueue::Ring {
 public:
  // Throws std::runtime_error if io_uring cannot be used.
  Ring() {
    if (const int result = calls_.init(kDepth, &ring_, 0); result < 0) fail(result);
    // A filter of system calls may allow the ring to be made, and not to be used.
    io_uring_prep_nop(io_uring_get_sqe(&ring_));
    if (const int result = calls_.submit_and_wait(&ring_, 1); result < 0) {
      calls_.exit(&ring_);
      fail(result);
    }
    in_flight_ = 1;
    next();
  }
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;
  ~Ring() { calls_.exit(&ring_); }

  void add(const Read& read, size_t number) {
    io_uring_sqe* entry = io_uring_get_sqe(&ring_);
    check(entry != nullptr);
    io_uring_prep_read(entry, read.file->descriptor(), read.into.data(),
                       static_cast<unsigned>(read.into.size()), read.offset);
    entry->user_data = number;
    ++in_flight_;
  }

  bool is_busy() const { return in_flight_ > 0; }

  // The kernel may still write to the buffers, so this cannot give up. The ring has worked before,
  // so it fails only for a signal or a passing lack of memory.
  Completion next() {
    io_uring_cqe* entry = nullptr;
    while (io_uring_sq_ready(&ring_) > 0 || calls_.peek(&ring_, &entry, 1) == 0) {
      if (calls_.submit_and_wait(&ring_, 1) < 0) std::this_thread::sleep_for(Millis{1});
    }
    const Completion completion{entry->user_data, entry->res};
    io_uring_cq_advance(&ring_, 1);
    --in_flight_;
    return completion;
  }

 private:
  // liburing's other functions are inline.
  struct Calls {
    SharedLibrary library{"liburing.so.2", "liburing2"};
    decltype(&io_uring_queue_init) init =
        library.find<int(unsigned, io_uring*, unsigned)>("io_uring_queue_init");
    decltype(&io_uring_queue_exit) exit = library.find<void(io_uring*)>("io_uring_queue_exit");
    decltype(&io_uring_submit_and_wait) submit_and_wait =
        library.find<int(io_uring*, unsigned)>("io_uring_submit_and_wait");
    decltype(&io_uring_peek_batch_cqe) peek =
        library.find<unsigned(io_uring*, io_uring_cqe**, unsigned)>("io_uring_peek_batch_cqe");
  };

  static const Calls& calls() {
    static const Calls kLoaded;
    return kLoaded;
  }

  [[noreturn]] static void fail(int result) {
    throw std::system_error(-result, std::generic_category(), "the kernel refuses io_uring");
  }

  const Calls& calls_ = calls();
  io_uring ring_{};
  size_t in_flight_ = 0;
};

#else

class ReadQueue::Ring {
 public:
  Ring() { throw std::runtime_error("ctxmem was built without liburing-dev"); }
  void add(const Read&, size_t) {}
  bool is_busy() const { return false; }
  Completion next() { return {}; }
};

#endif

std::string ReadQueue::io_uring_problem() {
  try {
    const Ring ring;
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return {};
}

ReadQueue::ReadQueue(bool may_use_io_uring) : may_open_ring_(may_use_io_uring) {}
ReadQueue::~ReadQueue() = default;

void ReadQueue::run(std::span<Read> reads, const std::function<void(size_t)>& done) {
  check(reads.size() <= kDepth);
  const auto has_descriptor = [](const Read& read) {
    return !read.error && read.file->descriptor() >= 0;
  };
  // A single read gains nothing from the ring.
  const bool wants_ring = std::ranges::count_if(reads, has_descriptor) > 1;
  if (wants_ring && std::exchange(may_open_ring_, false)) {
    try {
      ring_ = std::make_unique<Ring>();
    } catch (const std::runtime_error&) {
      ring_.reset();  // the node has logged io_uring_problem() at its start
    }
  }
  const bool uses_ring = wants_ring && ring_;
  for (size_t i = 0; i < reads.size(); ++i) {
    if (uses_ring && has_descriptor(reads[i])) continue;
    read_rest(reads[i]);
    done(i);
    reads[i].file.reset();
  }
  if (!uses_ring) return;

  for (size_t i = 0; i < reads.size(); ++i) {
    if (reads[i].file) ring_->add(reads[i], i);
  }
  try {
    while (ring_->is_busy()) {
      const auto [number, result] = ring_->next();
      note_result(reads[number], result);
      read_rest(reads[number]);
      done(number);
    }
  } catch (...) {
    while (ring_->is_busy()) ring_->next();
    throw;
  }
}

}  // namespace ctxmem::flash
