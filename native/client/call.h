#pragma once

#include "client/durability.h"

namespace ctxmem {

// One batch. Any number of threads may run it together, each on a lane of its own, taking one
// window of blocks after another. Once it is done, nothing touches the caller's memory.
class Call {
 public:
  struct Target {
    std::string space;
    uint32_t block_bytes;
    std::vector<Key> keys;
    Steady::time_point deadline;
  };

  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  virtual ~Call() = default;

  // How many threads it can keep busy.
  virtual size_t width() const { return 1; }
  // `entered` runs once the call cannot finish without this thread.
  void run(Link& link, const std::function<void()>& entered = {});
  // Windows that are under way finish.
  void cancel();
  // Whether it is done.
  bool wait_until(Steady::time_point limit);

  // Valid once it is done.
  const std::vector<Status>& statuses() const { return statuses_; }
  const std::vector<uint32_t>& sizes() const { return sizes_; }

 protected:
  explicit Call(Target target);

  // Works off windows for as long as there are any and going() holds.
  virtual void drain(Lane& lane) = 0;
  bool going();
  // Blocks that have no status yet will get this one.
  void stop(Status why);

  static constexpr Status kPending = Status::kWanted;
  const Target target_;
  std::vector<Status> statuses_;
  std::vector<uint32_t> sizes_;

 private:
  void finish(Status for_the_rest);

  std::mutex mutex_;
  std::condition_variable finished_;
  std::atomic<Status> stopped_ = Status::kOk;
  size_t runners_ = 0;
  bool done_ = false;
};

// Which keys are stored.
class LookupCall final : public Call {
 public:
  enum class Kind : uint8_t {
    kPrefix,  // all from the first miss on count as missing
    kEach,
    kPeek,  // each, without counting as a use
  };

  LookupCall(Target target, Kind kind) : Call(std::move(target)), kind_(kind) {}

 private:
  void drain(Lane& lane) override;

  Kind kind_;
};

// Acts on a session. It has one status, whose size is the number of blocks that it acted on.
class SteerCall final : public Call {
 public:
  SteerCall(wire::Steer request, Steady::time_point deadline)
      : Call({{}, 0, {Key{}}, deadline}), request_(std::move(request)) {}

 private:
  void drain(Lane& lane) override;

  wire::Steer request_;
};

class Transfer : public Call {
 public:
  size_t width() const override;

 protected:
  Transfer(Target target, Layout layout) : Call(std::move(target)), layout_(std::move(layout)) {}
  size_t blocks_per_window(const Lane& lane) const;
  std::vector<Key> keys(size_t first, size_t count) const;

  const Layout layout_;
};

class GetCall final : public Transfer {
 public:
  // Gets the target's `block_bytes` of each block, from `offset` on.
  GetCall(Target target, Layout layout, uint32_t offset)
      : Transfer(std::move(target), std::move(layout)), span_{offset, target_.block_bytes} {}

 private:
  void drain(Lane& lane) override;

  wire::Span span_;
  std::atomic<size_t> next_ = 0;
  // Once a tier has been too slow, further windows take only what is at hand.
  std::atomic<bool> impatient_ = false;
};

class PutCall final : public Transfer {
 public:
  struct Options {
    Label label;
    bool chain;
    std::optional<Key> parent;
    std::vector<uint32_t> sizes;  // empty: whole blocks
  };

  PutCall(Target target, Layout layout, Options options, Durability& durability);

 private:
  void drain(Lane& lane) override;
  wire::Put request(Lane& lane, size_t first, size_t count) const;

  Options options_;
  Durability& durability_;
  // Held while a window is reserved: out of order, a chain's later part could evict its earlier.
  std::mutex in_order_;
  size_t next_ = 0;
};

}  // namespace ctxmem
