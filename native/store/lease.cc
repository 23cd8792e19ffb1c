#include "store/lease.h"

#include "base/ranges.h"
#include "store/store.h"

namespace ctxmem {

void Lease::Release::operator()(Claims* claims) const {
  const std::unique_ptr<Claims> owned(claims);
  owned->store->release(*owned);
}

void Lease::narrow(uint32_t offset, uint32_t length) {
  std::vector<Bytes> kept;
  std::vector<size_t> first_kept{0};
  for (size_t i = 0; i < count(); ++i) {
    RangeCursor block(pieces(i));
    block.take(std::min(offset, sizes_[i]));
    sizes_[i] = std::min(length, static_cast<uint32_t>(block.left()));
    std::ranges::copy(block.take(sizes_[i]), std::back_inserter(kept));
    first_kept.push_back(kept.size());
  }
  pieces_ = std::move(kept);
  first_piece_ = std::move(first_kept);
}

}  // namespace ctxmem
