#include "client/packing.h"

#include "base/copy.h"

namespace ctxmem {
namespace {

// This leaves room for a window of 8 MiB with its headers, in a scratch region of twice that.
constexpr size_t kPackedWindowBytes = 16 * kMiB;

}  // namespace

uint32_t whole_block_bytes(const std::string& space, bool packed) {
  return wire::Namespace::block_bytes_in(space) - (packed ? packed::kHeaderBytes : 0);
}

// A node of the first release sends whole blocks, from which the excerpts are then taken here.
PackedGet::PackedGet(wire::Get request, const wire::Welcome& node, size_t most_bytes)
    : request_(std::move(request)), range_{request_.span.offset, request_.span.length} {
  if (node.extended && range_.length < whole_block_bytes(request_.space, true)) {
    request_.span_of = wire::SpanOf::kUnpacked;
  } else {
    request_.span = {0, whole_block_bytes(request_.space, false)};
  }
  const size_t each = Connection::scratch_bytes(request_) / request_.keys.size();
  request_.keys.resize(std::clamp<size_t>(most_bytes / each, 1, request_.keys.size()));
}

void PackedGet::unpack(wire::Blocks& reply, std::span<const Bytes> payload,
                       const Visit& visit) const {
  RangeCursor blocks(payload);
  for (size_t i = 0; i < reply.sizes.size(); ++i) {
    if (reply.statuses[i] != Status::kOk) continue;
    std::vector<Bytes> pieces = blocks.take(reply.sizes[i]);
    if (request_.span_of == wire::SpanOf::kStored) pieces = packed::excerpt_of(pieces, range_);
    const auto excerpt = packed::Excerpt::open(pieces, range_);
    const bool ok = excerpt && visit(i, *excerpt);
    reply.statuses[i] = ok ? Status::kOk : Status::kUnreadable;
    reply.sizes[i] = ok ? static_cast<uint32_t>(excerpt->size()) : 0;
  }
}

wire::Blocks get_packed(Connection& connection, wire::Get request, const Layout& layout,
                        size_t first) {
  const bool streaming = request.keys.size() * request.span.length >= Copier::kStreamingBatch;
  const PackedGet get(std::move(request), connection.welcome(), kPackedWindowBytes);
  std::vector<std::byte> unconverted(layout.slices.empty() ? 0 : layout.block_bytes());
  const auto decode = [&](wire::Blocks& reply, std::span<const Bytes> payload) {
    get.unpack(reply, payload, [&](size_t block, const packed::Excerpt& excerpt) {
      const std::array size{static_cast<uint32_t>(excerpt.size())};
      if (layout.slices.empty())
        return excerpt.decode(layout.ranges(first + block, size), streaming);
      if (size[0] != unconverted.size() || !excerpt.decode(std::array{Bytes(unconverted)}, false))
        return false;
      codec::block_to_page(unconverted, layout.slices, layout.page(first + block));
      return true;
    });
  };
  return connection.get(get.request(), decode);
}

std::vector<Bytes> pack_blocks(Connection& connection, const Layout& layout, size_t first,
                               std::span<const uint32_t> sizes) {
  size_t most = 0;
  for (const uint32_t size : sizes) most += packed::kHeaderBytes + size;
  Bytes room = connection.scratch(most)->bytes();
  std::vector<std::byte> converted(layout.slices.empty() ? 0 : layout.block_bytes());
  std::vector<Bytes> blocks;
  for (size_t i = 0; i < sizes.size(); ++i) {
    std::vector<Bytes> source{converted};
    if (layout.slices.empty()) {
      source = layout.ranges(first + i, sizes.subspan(i, 1));
    } else {
      codec::page_to_block(layout.slices, layout.page(first + i), converted);
    }
    const size_t size = packed::pack(layout.packing.value(), source, room);
    blocks.push_back(std::exchange(room, room.subspan(size)).first(size));
  }
  return blocks;
}

}  // namespace ctxmem
