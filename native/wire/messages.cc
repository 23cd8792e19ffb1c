#include "wire/messages.h"

#include "codec/packed_block.h"

namespace ctxmem::wire {

std::string Endpoint::text() const {
  const bool v6 = host.find(':') != std::string::npos;
  return (v6 ? "[" + host + "]" : host) + ":" + std::to_string(port);
}

uint32_t reply_bytes(Span span, SpanOf span_of) {
  if (span_of == SpanOf::kStored) return span.length;
  return static_cast<uint32_t>(packed::max_excerpt_bytes({span.offset, span.length}));
}

}  // namespace ctxmem::wire
