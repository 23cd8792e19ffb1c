#include "movers/mover.h"

#include <algorithm>

namespace ctxmem {

wire::RemoteRange RemoteRangeCursor::next(size_t at_most) {
  while (!left_.empty() && used_ == left_.front().length) {
    left_ = left_.subspan(1);
    used_ = 0;
  }
  if (left_.empty()) throw Refusal(Refusal::kMalformed, "the ranges are shorter than the blocks");
  const wire::RemoteRange& first = left_.front();
  const auto length = static_cast<uint32_t>(std::min<size_t>(at_most, first.length - used_));
  return {first.handle, length, first.address + std::exchange(used_, used_ + length)};
}

void RemoteRangeCursor::pair(Bytes local, std::vector<Move>& out) {
  while (!local.empty()) {
    const wire::RemoteRange remote = next(local.size());
    Move* last = out.empty() ? nullptr : &out.back();
    if (last != nullptr && last->handle == remote.handle &&
        last->address + last->local.size() == remote.address &&
        last->local.data() + last->local.size() == local.data()) {
      last->local = {last->local.data(), last->local.size() + remote.length};
    } else {
      out.push_back({local.first(remote.length), remote.handle, remote.address});
    }
    local = local.subspan(remote.length);
  }
}

void RemoteRangeCursor::skip(size_t size) {
  while (size > 0) size -= next(size).length;
}

}  // namespace ctxmem
