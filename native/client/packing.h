// Gets and puts of a packed namespace, whose blocks the client encodes and decodes.
#pragma once

#include "client/connection.h"
#include "codec/packed_block.h"

namespace ctxmem {

// A get of packed blocks, turned into the request that this node needs.
class PackedGet {
 public:
  // Is given a block's number in the request. Returns false if the block is malformed.
  using Visit = std::function<bool(size_t, const packed::Excerpt&)>;

  // `request` has the span of the contents that is wanted. Keys are left out if more than
  // `most_bytes` could arrive.
  PackedGet(wire::Get request, const wire::Welcome& node, size_t most_bytes);

  const wire::Get& request() const { return request_; }
  // Visits the blocks that are ok, and makes the reply tell of their contents.
  void unpack(wire::Blocks& reply, std::span<const Bytes> payload, const Visit& visit) const;

 private:
  wire::Get request_;
  packed::Range range_;
};

// As Connection::get. It decodes from the arena where that is mapped.
wire::Blocks get_packed(Connection& connection, wire::Get request, const Layout& layout,
                        size_t first);

// Packs the blocks from `first` on, which have those sizes, into the connection's scratch region.
std::vector<Bytes> pack_blocks(Connection& connection, const Layout& layout, size_t first,
                               std::span<const uint32_t> sizes);

// The size of a namespace's whole blocks, as the caller sees them.
uint32_t whole_block_bytes(const std::string& space, bool packed);

}  // namespace ctxmem
