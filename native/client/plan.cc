#include "client/plan.h"

#include "base/copy.h"

namespace ctxmem {

void Plan::add(size_t block, size_t offset, Bytes range) {
  while (!range.empty()) {
    const uintptr_t begin = address_of(range.data());
    if (begin < backing_.begin || begin >= backing_.end) {
      backing_ = AddressMap::instance().find(begin);
      exposed_ = backing_.region ? expose_(backing_.region) : std::nullopt;
    }
    size_t size = std::min<size_t>(range.size(), backing_.end - begin);
    bool reachable = true;
    if (exposed_ && whole_pages_) {
      const size_t into_page = begin % page_size();
      reachable = into_page == 0 && size >= page_size();
      size = reachable ? round_down(size, page_size()) : std::min(size, page_size() - into_page);
    }
    if (exposed_ && reachable) {
      reach(range.first(size), *exposed_);
    } else {
      stage(block, offset, range.first(size));
    }
    offset += size;
    range = range.subspan(size);
  }
}

void Plan::reach(Bytes range, const wire::RemoteRange& region) {
  const auto size = static_cast<uint32_t>(range.size());
  const uint64_t address =
      region.address + backing_.offset + (address_of(range.data()) - backing_.begin);
  const bool after_direct =
      !remote_ranges_.empty() &&
      (staged_ranges_.empty() || staged_ranges_.back() + 1 < remote_ranges_.size());
  if (after_direct && remote_ranges_.back().handle == region.handle &&
      remote_ranges_.back().address + remote_ranges_.back().length == address &&
      direct_.back().data() + direct_.back().size() == range.data()) {
    remote_ranges_.back().length += size;
    direct_.back() = {direct_.back().data(), direct_.back().size() + size};
  } else {
    remote_ranges_.push_back({region.handle, size, address});
    direct_.push_back(range);
  }
}

void Plan::stage(size_t block, size_t offset, Bytes range) {
  if (staged_ranges_.empty() || staged_ranges_.back() + 1 < remote_ranges_.size()) {
    staged_ranges_.push_back(remote_ranges_.size());
    remote_ranges_.push_back({0, 0, staging_bytes_});
  }
  remote_ranges_.back().length += static_cast<uint32_t>(range.size());
  staged_.push_back({block, offset, range, staging_bytes_});
  staging_bytes_ += range.size();
}

void Plan::stage_in(Bytes staging, const wire::RemoteRange& seen_at) {
  staging_ = staging;
  for (const size_t i : staged_ranges_) {
    remote_ranges_[i].handle = seen_at.handle;
    remote_ranges_[i].address += seen_at.address;
  }
}

size_t Plan::copy_to_staging() const {
  for (const Staged& b : staged_)
    std::memcpy(&staging_[b.staged_at], b.range.data(), b.range.size());
  return staging_bytes_;
}

size_t Plan::copy_from_staging(std::span<const uint32_t> sizes) const {
  Copier copier;
  size_t copied = 0;
  for (const Staged& b : staged_) {
    // The rest of the staging region holds an earlier window's bytes.
    if (b.block >= sizes.size() || b.offset >= sizes[b.block]) continue;
    const size_t size = std::min<size_t>(b.range.size(), sizes[b.block] - b.offset);
    copier.copy(b.range.data(), &staging_[b.staged_at], size,
                staging_bytes_ >= Copier::kStreamingBatch);
    copied += size;
  }
  return copied;
}

}  // namespace ctxmem
