#include "client/read_ahead.h"

#include <algorithm>
#include <new>

namespace ctxmem {
namespace {

// What a block's record takes, so that tiny blocks are bounded too.
constexpr size_t kRecordBytes = 128;
constexpr Millis kLongestIdle{10'000};
constexpr Millis kSweepInterval{1'000};

}  // namespace

size_t ReadAhead::room_for(size_t size) const {
  return (limit_ - std::min<size_t>(limit_, *used_)) / (size + kRecordBytes);
}

ReadAhead::Buffer ReadAhead::allocate(size_t blocks, size_t size) {
  const size_t cost = blocks * (size + kRecordBytes);
  const bool fits = (*used_ += cost) <= limit_;
  std::byte* memory = fits ? new (std::nothrow) std::byte[blocks * size] : nullptr;
  if (memory == nullptr) {
    *used_ -= cost;
    return nullptr;
  }
  return {memory, [used = used_, cost](const std::byte* freed) {
            delete[] freed;
            *used -= cost;
          }};
}

void ReadAhead::add(const Source& source, const Key& key, Rest rest, uint32_t end) {
  const uint32_t undelivered = end - rest.offset;
  const MutexLock lock(mutex_);
  Block& block = blocks_of(source)[key];
  // Two layers' gets may both have read it ahead.
  if (block.rest.version == rest.version && block.rest.offset <= rest.offset) return;
  block = {std::move(rest), end, undelivered, false, Steady::now()};
}

const ReadAhead::Block* ReadAhead::covering(const Blocks& blocks, const Key& key, wire::Span span) {
  const auto found = blocks.find(key);
  return found != blocks.end() && found->second.rest.offset <= span.offset ? &found->second
                                                                           : nullptr;
}

std::vector<ReadAhead::Rest> ReadAhead::find(const Source& source, Keys keys, wire::Span span) {
  std::vector<Rest> found;
  const MutexLock lock(mutex_);
  const Blocks& blocks = blocks_of(source);
  for (const Key& key : keys) {
    const Block* block = covering(blocks, key, span);
    if (block == nullptr) break;
    found.push_back(block->rest);
  }
  return found;
}

size_t ReadAhead::count_lacking(const Source& source, Keys keys, wire::Span span) {
  const MutexLock lock(mutex_);
  const Blocks& blocks = blocks_of(source);
  const auto is_held = [&](const Key& key) { return covering(blocks, key, span) != nullptr; };
  return static_cast<size_t>(std::ranges::find_if(keys, is_held) - keys.begin());
}

// Layers may arrive out of order, and two loads may share a block. So neither the last span nor
// the number of bytes shows by itself that a block is done with.
void ReadAhead::note_delivered(const Source& source, Keys keys, wire::Span span) {
  const auto now = Steady::now();
  const MutexLock lock(mutex_);
  Blocks& blocks = blocks_of(source);
  for (const Key& key : keys) {
    const auto found = blocks.find(key);
    if (found == blocks.end()) continue;
    Block& block = found->second;
    block.used = now;
    block.undelivered -= std::min(block.undelivered, span.length);
    block.reached_end |= span.offset + span.length >= block.end;
    if (block.reached_end && block.undelivered == 0) blocks.erase(found);
  }
}

void ReadAhead::forget(const Source& source, Keys keys) {
  const MutexLock lock(mutex_);
  Blocks& blocks = blocks_of(source);
  for (const Key& key : keys) blocks.erase(key);
}

void ReadAhead::forget_idle(Steady::time_point now) {
  const MutexLock lock(mutex_);
  if (now < next_sweep_) return;
  next_sweep_ = now + kSweepInterval;
  for (auto& [source, blocks] : sources_) {
    std::erase_if(blocks, [&](const auto& one) { return one.second.used + kLongestIdle < now; });
  }
  std::erase_if(sources_, [](const auto& one) { return one.second.empty(); });
}

}  // namespace ctxmem
