#include "client/conversion.h"

#include "base/copy.h"

namespace ctxmem {

wire::Blocks get_converted(Connection& connection, const wire::Get& request, const Layout& layout,
                           size_t first) {
  std::vector<std::byte> joined;
  const auto convert = [&](wire::Blocks& reply, std::span<const Bytes> payload) {
    RangeCursor blocks(payload);
    for (size_t i = 0; i < reply.sizes.size(); ++i) {
      if (reply.statuses[i] != Status::kOk) continue;
      std::vector<Bytes> pieces = blocks.take(reply.sizes[i]);
      if (reply.sizes[i] != layout.block_bytes()) {
        reply.statuses[i] = Status::kUnreadable;
        continue;
      }
      if (pieces.size() > 1) {
        joined.resize(layout.block_bytes());
        Copier::gather(joined.data(), pieces);
        pieces = {joined};
      }
      codec::block_to_page(pieces.front(), layout.slices, layout.page(first + i));
    }
  };
  return connection.get(request, convert);
}

wire::PutState fill_converted(Connection& connection, const wire::PutState& reserved,
                              const Layout& layout, size_t first) {
  const size_t size = layout.block_bytes();
  const auto wanted = static_cast<size_t>(std::ranges::count(reserved.statuses, Status::kWanted));
  if (wanted == 0) return reserved;
  const auto& scratch = connection.scratch(wanted * size);
  Bytes room = scratch->bytes();
  std::vector<Bytes> blocks(reserved.statuses.size());
  for (size_t i = 0; i < blocks.size(); ++i) {
    if (reserved.statuses[i] != Status::kWanted) continue;
    blocks[i] = std::exchange(room, room.subspan(size)).first(size);
    codec::page_to_block(layout.slices, layout.page(first + i), blocks[i]);
  }
  return connection.fill(reserved, blocks, scratch);
}

}  // namespace ctxmem
