#include "wire/messages.h"

#include "codec/packed_block.h"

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

std::string Endpoint::text() const {
  const bool v6 = host.find(':') != std::string::npos;
  return (v6 ? "[" + host + "]" : host) + ":" + std::to_string(port);
}

bool Namespace::is_primary() const {
  // A shard names each of its parts as RANK/SIZE or FIRST-LAST/SIZE.
  for (size_t slash = 0; (slash = shard.find('/', slash + 1)) != std::string::npos;) {
    const size_t start = shard.find_last_not_of("0123456789-", slash - 1) + 1;
    const size_t end = std::min(slash, shard.find('-', start));
    if (shard.find_first_not_of('0', start) < end) return false;
  }
  return group.empty() || group == "kv" || group.starts_with("full") ||
         group.starts_with("layers=0-");
}

bool Namespace::is_of(std::string_view name) const {
  const std::string_view bare = std::string_view(model).substr(0, model.rfind('@'));
  return name == model || name == bare || name == bare.substr(bare.rfind('/') + 1);
}

uint32_t reply_bytes(Span span, SpanOf span_of) {
  if (span_of == SpanOf::kStored) return span.length;
  return static_cast<uint32_t>(packed::max_excerpt_bytes({span.offset, span.length}));
}

std::string Namespace::encode() const {
  Writer writer;
  fields(*this, writer);
  return {reinterpret_cast<const char*>(writer.bytes.data()), writer.bytes.size()};
}

}  // namespace ctxmem::wire
