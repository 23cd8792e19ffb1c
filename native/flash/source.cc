#include "flash/source.h"

#include <fcntl.h>
#include <unistd.h>

#include <system_error>

namespace ctxmem::flash {
namespace {

constexpr Millis kLongestWaitForPermit{5'000};

class PosixFile final : public File {
 public:
  explicit PosixFile(Fd fd) : fd_(std::move(fd)) {}

  // Some file systems accept O_DIRECT when a file is opened, and reject it only here. They all
  // reject it for the unaligned rest of a short read.
  size_t read(Bytes into, uint64_t offset) override {
    for (bool direct = true;;) {
      const ssize_t got = pread(fd_.get(), into.data(), into.size(), static_cast<off_t>(offset));
      if (got >= 0) return got;
      if (errno == EINVAL && std::exchange(direct, false)) {
        fcntl(fd_.get(), F_SETFL, 0);
      } else if (errno != EINTR) {
        throw_errno("read");
      }
    }
  }

  int descriptor() const override { return fd_.get(); }

 private:
  Fd fd_;
};

}  // namespace

Source::ReadPermit::ReadPermit(Source& source) : source_(source) {
  const auto give_up = Steady::now() + kLongestWaitForPermit;
  const MutexLock lock(source_.mutex_);
  while (source_.free_permits_ == 0) {
    if (!source_.turn_ended_.wait_until(source_.mutex_, give_up) && source_.free_permits_ == 0) {
      source_.readable = false;
      throw std::system_error(ETIMEDOUT, std::generic_category(), "reads hang");
    }
  }
  --source_.free_permits_;
}

Source::ReadPermit::~ReadPermit() {
  const MutexLock lock(source_.mutex_);
  ++source_.free_permits_;
  source_.turn_ended_.notify_one();
}

std::unique_ptr<File> DirectorySource::open(const std::string& name) {
  const std::string path = path_ + "/" + name;
  int fd = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT);
  if (fd < 0 && errno == EINVAL) fd = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (fd < 0) throw_errno("open");
  return std::make_unique<PosixFile>(Fd(fd));
}

}  // namespace ctxmem::flash
