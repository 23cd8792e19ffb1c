#include "codec/chunk.h"
#include "codec/codec.h"

namespace ctxmem::codec {
namespace {

// The lost bits all lie in a value's high byte, just below the sign.
bool apply_patches(Format format, ConstBytes patches, Bytes chunk) {
  const unsigned shift = bits_of(format) - 9;
  const unsigned kept = 0x80U | ((1U << shift) - 1);
  for (size_t i = 0; i < patches.size() / kPatchBytes; ++i) {
    const uint16_t patch = load_word(patches.data(), i);
    const size_t high = patch % kChunkValues * sizeof(uint16_t) + 1;
    const unsigned lost = patch >> kIndexBits << shift;
    if (high >= chunk.size() || lost > 0x7f) return false;
    chunk[high] = static_cast<std::byte>((static_cast<unsigned>(chunk[high]) & kept) | lost);
  }
  return true;
}

// Decodes one chunk into the start of `rest`. Returns how many bytes of `source` it consumed.
std::optional<size_t> decode_chunk(Format format, ConstBytes source, Bytes rest,
                                   const Kernel& kernel) {
  const Bytes chunk = rest.first(chunk_bytes(rest.size()));
  if (source.size() >= sizeof kVerbatim + chunk.size() &&
      load_word(source.data(), 0) == kVerbatim) {
    std::ranges::copy(source.subspan(sizeof kVerbatim, chunk.size()), chunk.begin());
    return sizeof kVerbatim + chunk.size();
  }

  ChunkHeader header{};
  if (source.size() < sizeof header) return std::nullopt;
  std::memcpy(&header, source.data(), sizeof header);
  const ConstBytes body = source.subspan(sizeof header);
  const size_t packed = packed_bytes(format, chunk.size());
  const size_t patches = header.patches * kPatchBytes;
  if (header.patches > max_patches(format, chunk.size()) || body.size() < packed + patches) {
    return std::nullopt;
  }
  for (size_t tile = 0; tile < chunk.size() / kTileBytes; ++tile) {
    const size_t at = tile * packed_tile_bytes(format);
    prefetch(body, at + kChunkBytes, packed_tile_bytes(format));
    prefetch(rest, tile * kTileBytes + kChunkBytes, kTileBytes);
    kernel.unpack(format, header.bases, &body[at], &chunk[tile * kTileBytes]);
  }
  if (!apply_patches(format, body.subspan(packed, patches), chunk)) return std::nullopt;
  return sizeof header + packed + patches;
}

}  // namespace

bool decode(Format format, ConstBytes source, Bytes out, const Kernel& kernel) {
  while (const size_t chunk = chunk_bytes(out.size())) {
    const auto size = decode_chunk(format, source, out, kernel);
    if (!size) return false;
    source = source.subspan(*size);
    out = out.subspan(chunk);
  }
  if (source.size() != out.size()) return false;
  std::ranges::copy(source, out.begin());
  return true;
}

}  // namespace ctxmem::codec
