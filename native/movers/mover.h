#pragma once

#include <vector>

#include "wire/messages.h"

namespace ctxmem {

// A range of the node's memory, and the range of the client's that it goes to or comes from.
struct Move {
  Bytes local;
  uint32_t handle;
  uint64_t address;
};

// Walks the client's ranges, which together form one stream of bytes. Throws Refusal at its end.
class RemoteRangeCursor {
 public:
  explicit RemoteRangeCursor(std::span<const wire::RemoteRange> ranges) : left_(ranges) {}

  // Matches `local` with the stream's next bytes. Neighbouring moves are merged.
  void pair(Bytes local, std::vector<Move>& out);
  void skip(size_t size);

 private:
  wire::RemoteRange next(size_t at_most);

  std::span<const wire::RemoteRange> left_;
  uint32_t used_ = 0;  // of the first
};

// Reaches into a client's memory from the node. When a call returns or throws, nothing is in
// flight any more. (TCP needs none: its payload follows the frames on the socket.)
class Mover {
 public:
  Mover() = default;
  Mover(const Mover&) = delete;
  Mover& operator=(const Mover&) = delete;
  virtual ~Mover() = default;

  // On return, the bytes are in place and visible to the client. `flush` is that of a GET.
  virtual void push(std::span<const Move> moves, const wire::RemoteRange& flush) = 0;
  virtual void pull(std::span<const Move> moves) = 0;
  // Writes `value` to the client's 8 bytes, which proves the path.
  virtual void probe(const wire::RemoteRange& target, uint64_t value) = 0;
};

}  // namespace ctxmem
