#pragma once

#include <atomic>
#include <map>
#include <memory>

#include "base/mutex.h"
#include "base/system.h"
#include "wire/messages.h"

namespace ctxmem {

// The later spans of blocks that a node cannot keep in DRAM between one layer's get and the next.
// A cold tier reads a block whole, so without these it would read the block once for each layer.
//
// It is bounded, and when it is full it takes no more: what it has is needed as soon as anything
// new would be. Its bytes may be used only once the node has confirmed their version. Thread-safe.
class ReadAhead {
 public:
  // A node's boot id, and a namespace.
  using Source = std::pair<uint64_t, std::string>;
  using Buffer = std::shared_ptr<std::byte>;

  // A block from `offset` to its end.
  struct Rest {
    Buffer buffer;  // that holds `bytes`
    ConstBytes bytes;
    uint32_t offset = 0;
    uint64_t version = 0;

    ConstBytes part(wire::Span span) const {
      const ConstBytes tail = bytes.subspan(std::min<size_t>(span.offset - offset, bytes.size()));
      return tail.first(std::min<size_t>(span.length, tail.size()));
    }
  };

  explicit ReadAhead(size_t limit) : limit_(limit) {}

  // This takes no lock, and nearly always holds.
  bool empty() const { return *used_ == 0; }
  size_t bytes() const { return *used_; }
  // How many more blocks of that size it has room for.
  size_t room_for(size_t size) const;
  // Memory for that many blocks, which counts until its last reference goes. Null without room.
  Buffer allocate(size_t blocks, size_t size);
  // Keeps the block until its spans from `rest.offset` up to `end` have been delivered.
  void add(const Source& source, const Key& key, Rest rest, uint32_t end);

  // The leading keys that it has that span of.
  std::vector<Rest> find(const Source& source, Keys keys, wire::Span span);
  // The number of leading keys that it lacks that span of.
  size_t count_lacking(const Source& source, Keys keys, wire::Span span);
  void note_delivered(const Source& source, Keys keys, wire::Span span);
  void forget(const Source& source, Keys keys);
  // Forgets the blocks of loads that seem to have been abandoned.
  void forget_idle(Steady::time_point now);

 private:
  struct Block {
    Rest rest;
    uint32_t end = 0;
    uint32_t undelivered = 0;
    bool reached_end = false;
    Steady::time_point used;
  };
  using Blocks = std::map<Key, Block>;

  Blocks& blocks_of(const Source& source) REQUIRES(mutex_) { return sources_[source]; }
  static const Block* covering(const Blocks& blocks, const Key& key, wire::Span span);

  const size_t limit_;
  // Buffers refer to it, and may outlive this object.
  const std::shared_ptr<std::atomic<size_t>> used_ = std::make_shared<std::atomic<size_t>>(0);
  Mutex mutex_;
  std::map<Source, Blocks> sources_ GUARDED_BY(mutex_);
  Steady::time_point next_sweep_ GUARDED_BY(mutex_);
};

}  // namespace ctxmem
