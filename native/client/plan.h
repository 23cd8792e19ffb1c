#pragma once

#include <functional>

#include "client/memory.h"
#include "wire/messages.h"

namespace ctxmem {

// Describes a window of the caller's memory as ranges for the node. What the node cannot reach
// passes through a staging region.
class Plan {
 public:
  // The range at which the node sees a region's first byte, if it can see it.
  using Expose = std::function<std::optional<wire::RemoteRange>(const std::shared_ptr<Region>&)>;

  // With `whole_pages`, partial pages are staged, so that revoking pages disturbs no neighbour.
  Plan(Expose expose, bool whole_pages) : expose_(std::move(expose)), whole_pages_(whole_pages) {}

  // `offset` is where `range` lies in its block.
  void add(size_t block, size_t offset, Bytes range);

  size_t staging_bytes() const { return staging_bytes_; }
  // This must be called if staging_bytes() is not 0.
  void stage_in(Bytes staging, const wire::RemoteRange& seen_at);

  const std::vector<wire::RemoteRange>& remote_ranges() const { return remote_ranges_; }
  // The caller's memory that the node touches itself.
  const std::vector<Bytes>& direct() const { return direct_; }

  // Both return the bytes copied. sizes[block] says how much of each block arrived.
  size_t copy_to_staging() const;
  size_t copy_from_staging(std::span<const uint32_t> sizes) const;

 private:
  struct Staged {
    size_t block;
    size_t offset;
    Bytes range;
    size_t staged_at;
  };

  void stage(size_t block, size_t offset, Bytes range);
  void reach(Bytes range, const wire::RemoteRange& region);

  Expose expose_;
  bool whole_pages_;
  Backing backing_;  // the last one used, and how the node sees it
  std::optional<wire::RemoteRange> exposed_;
  std::vector<wire::RemoteRange> remote_ranges_;
  std::vector<size_t> staged_ranges_;
  std::vector<Staged> staged_;
  std::vector<Bytes> direct_;
  Bytes staging_;
  size_t staging_bytes_ = 0;
};

}  // namespace ctxmem
