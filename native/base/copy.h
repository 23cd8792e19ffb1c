#pragma once

#include "base/bytes.h"

namespace ctxmem {

// Copies a batch of ranges. Streaming stores bypass the cache, which saves reading each target
// line first; they are weakly ordered, so the batch is visible to others once the Copier is gone.
class Copier {
 public:
  // Below this, what was copied is likely to be read again while it is still in the cache.
  static constexpr size_t kStreamingBatch = 256 * kKiB;

  Copier() = default;
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;
  ~Copier();

  // `next` is where the following copy will read, if that is known.
  void copy(std::byte* to, const std::byte* from, size_t size, bool streaming,
            const std::byte* next = nullptr);

  // Copies the sources, end to end, to the targets, which have as many bytes.
  static void scatter(std::span<const Bytes> sources, std::span<const Bytes> targets);

  // Copies the sources, end to end, to a target that is read again at once and so should stay in
  // the cache.
  static void gather(std::byte* to, std::span<const Bytes> sources);

 private:
  bool streamed_ = false;
};

}  // namespace ctxmem
