// What a block belongs to, as frames and segments encode it.
#pragma once

#include "wire/frame.h"

namespace ctxmem::wire {

constexpr size_t kMaxText = 1024;  // bytes in a session, or in one field of a namespace

// The decoded form of the `space` field.
struct Namespace {
  static constexpr bool kComposite = true;
  uint32_t block_bytes = 0;
  uint32_t block_tokens = 0;
  std::string model, dtype, layout, shard, group;

  // Throws Refusal unless the encoding is whole and within the limits.
  static Namespace decode(std::string_view space);
  std::string encode() const;
  // The tokens that a hit saves. An engine spreads a token over several namespaces, so only the one
  // of rank 0 and full attention gives block_tokens, and the others give 0.
  uint32_t tokens_saved() const { return is_primary() ? block_tokens : 0; }
  // Whether it is the first of an engine's shards and groups, which are stored and lost together.
  bool is_primary() const;
  // Whether `name` is the model's, with or without its revision or its organisation.
  bool matches_model(std::string_view name) const;
  // Reads only that field. Throws Refusal.
  static uint32_t block_bytes_in(std::string_view space);
  // Inside a node, and between nodes, the tenant's name follows the encoding. Throws Refusal.
  static std::string_view tenant_in(std::string_view space);
  static Namespace decode_with_tenant(std::string_view space) {
    return decode(space.substr(0, space.size() - tenant_in(space).size()));
  }
  static void fields(auto& m, auto& io) {
    io(m.block_bytes, m.block_tokens, m.model, m.dtype, m.layout, m.shard, m.group);
  }
};

}  // namespace ctxmem::wire
