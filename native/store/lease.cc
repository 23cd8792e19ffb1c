#include "store/lease.h"

#include "base/ranges.h"
#include "codec/packed_block.h"
#include "store/store.h"

namespace ctxmem {

void Lease::Release::operator()(Claims* claims) const {
  const std::unique_ptr<Claims> owned(claims);
  owned->store->release(*owned);
}

void Lease::narrow(const Portion& portion) {
  std::vector<Bytes> kept;
  std::vector<size_t> first_kept{0};
  for (size_t i = 0; i < count(); ++i) {
    std::vector<Bytes> part;
    if (portion.unpacked_bytes > 0) {
      part = packed::excerpt_of(pieces(i), {portion.offset, portion.length});
    } else {
      RangeCursor block(pieces(i));
      block.skip(std::min(portion.offset, sizes_[i]));
      part = block.take(std::min<size_t>(portion.length, block.left()));
    }
    sizes_[i] = static_cast<uint32_t>(RangeCursor(part).left());
    std::ranges::copy(part, std::back_inserter(kept));
    first_kept.push_back(kept.size());
  }
  pieces_ = std::move(kept);
  first_piece_ = std::move(first_kept);
}

}  // namespace ctxmem
