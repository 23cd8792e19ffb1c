#pragma once

#include <atomic>
#include <string>
#include <utility>
#include <vector>

#include "base/mutex.h"

namespace ctxmem {

// A bounded queue of log lines, which Python polls, so that native threads never take the GIL.
class Journal {
 public:
  // The levels of Python's logging module.
  static constexpr int kInfo = 20;
  static constexpr int kWarning = 30;
  using Line = std::pair<int, std::string>;

  void write(int level, std::string text) {
    const MutexLock lock(mutex_);
    const bool repeated = !lines_.empty() && lines_.back().second == text;
    if (lines_.size() < kMaxLines && !repeated) lines_.emplace_back(level, std::move(text));
    unread_ = true;
  }

  std::vector<Line> take() {
    if (!unread_.exchange(false)) return {};
    const MutexLock lock(mutex_);
    return std::exchange(lines_, {});
  }

 private:
  static constexpr size_t kMaxLines = 32;

  Mutex mutex_;
  std::vector<Line> lines_ GUARDED_BY(mutex_);
  std::atomic<bool> unread_ = false;
};

}  // namespace ctxmem
