// Which keys of a chain stand for it in the directory, and which node keeps their entries. This
// comment specifies that part of protocol version 1. Clients of one cluster must agree on it, or
// they do not find each other's entries.
//
// fold(a) is the XOR of the two halves of the 128-bit product of a and 0x9e3779b97f4a7c15.
//
// - A key's mark is its first 8 bytes XOR the fold of its last 8, both as little-endian integers.
// - An entry names a node by the low 32 bits of its boot_id, with the lowest bit set.
// - A chain's anchor is the key at the last of the positions 0, 256, 1,024, 4,096 and so on that
//   the chain has.
// - The chain's entries are kept by the node that has the highest
//   fold(fold(the anchor's mark) XOR boot_id), among the nodes that are up.
// - A lookup sends the marks of these keys: for each power of 4, the last 64 keys past the anchor
//   that end a multiple of that power, deepest first; and then the anchor.
// - Its tips are chosen in the same way with the last 2 keys, less those that other chains share.
// - If no mark has an entry, the client tries the previous anchor.
#pragma once

#include <bit>

#include "base/hash.h"
#include "types/block.h"

namespace ctxmem {

using Mark = uint64_t;     // stands for a key
using NodeId = uint64_t;   // a node's boot id, which is the same under all of its names
using NodeTag = uint32_t;  // stands for a NodeId in an entry

constexpr size_t kMaxListedNodes = 8;
constexpr size_t kMaxMarks = 512;  // in one request

// The directory's answer. It has no nodes if no mark had an entry.
struct Holders {
  uint16_t mark = 0;  // which of the request's
  std::vector<NodeTag> nodes;
};

inline Mark mark_of(const Key& key) {
  const auto halves = std::bit_cast<std::array<uint64_t, 2>>(key);
  return halves[0] ^ fold_multiply(halves[1], kGoldenRatio);
}
std::vector<Mark> marks_of(Keys keys);

inline NodeTag tag_of(NodeId node) { return static_cast<NodeTag>(node) | 1; }

namespace marks {

// The position of the key that chooses the directory's node for a chain of this length: the last of
// 0, 256, 1024, 4096 and so on. Chains that share a system prompt thus part ways as they grow.
size_t anchor_of(size_t length);

// The positions that a lookup asks about, deepest first and the anchor last. They are dense near
// the chain's end and sparse far from it, so they include a tip of any shorter length of the chain.
std::vector<size_t> samples(size_t length, size_t anchor);

// The few of those positions that get entries, deepest first. Each level has two, since the next
// turn often replaces the chain's last block.
std::vector<size_t> tips(size_t length, size_t anchor);

// Of all nodes, the one with the highest score keeps the entries of chains with that anchor.
uint64_t score(NodeId node, Mark anchor);

}  // namespace marks
}  // namespace ctxmem
