// Keeps a forked child from using the threads, locks, sockets and verbs objects that it inherits.
#pragma once

#include <memory>

namespace ctxmem {

// Grows by one in each forked child.
unsigned fork_generation();

// A child closes its copy of every tracked socket. It would otherwise keep the connection open
// after the parent has died, and the node would not notice.
void close_in_children(int fd);
void stop_tracking(int fd);

// Owns an object for the process that made it. A child neither sees it nor destroys it.
template <typename T>
class ProcessLocal {
 public:
  explicit ProcessLocal(std::shared_ptr<T> object) { reset(std::move(object)); }
  ProcessLocal(const ProcessLocal&) = delete;
  ProcessLocal& operator=(const ProcessLocal&) = delete;
  ~ProcessLocal() { abandon_if_inherited(); }

  bool inherited() const { return generation_ != fork_generation(); }
  std::shared_ptr<T> get() const { return inherited() ? nullptr : *object_; }

  void reset(std::shared_ptr<T> object) {
    abandon_if_inherited();
    object_ = std::make_unique<std::shared_ptr<T>>(std::move(object));
    generation_ = fork_generation();
  }

 private:
  void abandon_if_inherited() {
    if (inherited()) [[maybe_unused]]
      auto* leaked = object_.release();
  }

  std::unique_ptr<std::shared_ptr<T>> object_;
  unsigned generation_ = 0;
};

}  // namespace ctxmem
