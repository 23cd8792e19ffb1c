#include "wire/namespace.h"

#include "types/block.h"

namespace ctxmem::wire {

Namespace Namespace::decode(std::string_view space) {
  Namespace decoded;
  Reader reader(std::as_bytes(std::span(space)));
  fields(decoded, reader);
  if (!reader.finished()) throw Refusal(Refusal::kMalformed, "a namespace has extra bytes");
  if (decoded.block_bytes == 0 || decoded.block_bytes > kMaxBlockBytes) {
    throw Refusal(Refusal::kLimit, "block_bytes must be between 1 byte and 1 GiB");
  }
  for (const auto* text :
       {&decoded.model, &decoded.dtype, &decoded.layout, &decoded.shard, &decoded.group}) {
    if (text->size() > kMaxText) {
      throw Refusal(Refusal::kLimit, "a namespace field is longer than 1,024 bytes");
    }
  }
  return decoded;
}

std::string_view Namespace::tenant_in(std::string_view space) {
  Reader reader(std::as_bytes(std::span(space)));
  uint64_t numbers = 0;
  reader(numbers);
  for (int text = 0; text < 5; ++text) reader.skip_text();
  return space.substr(space.size() - reader.rest().size());
}

uint32_t Namespace::block_bytes_in(std::string_view space) {
  uint32_t block_bytes = 0;
  Reader reader(std::as_bytes(std::span(space)));
  reader(block_bytes);
  return block_bytes;
}

bool Namespace::is_primary() const {
  // A shard names each of its parts as RANK/SIZE or FIRST-LAST/SIZE.
  for (size_t slash = 0; (slash = shard.find('/', slash + 1)) != std::string::npos;) {
    size_t start = shard.find_last_not_of("0123456789-", slash - 1) + 1;
    if (shard[start] == '-') ++start;  // as in "tp-1/4"
    const size_t end = std::min(slash, shard.find('-', start));
    if (shard.find_first_not_of('0', start) < end) return false;
  }
  return group.empty() || group == "kv" || group.starts_with("full") ||
         group.starts_with("layers=0-");
}

bool Namespace::matches_model(std::string_view name) const {
  const std::string_view bare = std::string_view(model).substr(0, model.rfind('@'));
  return name == model || name == bare || name == bare.substr(bare.rfind('/') + 1);
}

std::string Namespace::encode() const {
  Writer writer;
  fields(*this, writer);
  return {reinterpret_cast<const char*>(writer.bytes.data()), writer.bytes.size()};
}

}  // namespace ctxmem::wire
