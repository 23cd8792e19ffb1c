#include "codec/chunk.h"
#include "codec/codec.h"

namespace ctxmem::codec {
namespace {

// The values that need a patch, each as its position by tile, then column, then row.
struct Outliers {
  // Flags are scanned this many at a time, set or not, which avoids a mispredicted branch on most
  // words.
  static constexpr size_t kBurst = 4;
  std::array<uint16_t, kChunkValues + 1> positions;
  size_t count;
};

// Picks bases so that each window of packable ranks ends at its rows' largest value. This is quick,
// and nearly always close to the best choice.
Bases bases_at_peaks(Format format, ConstBytes chunk, const Kernel& kernel) {
  Bases bases = kernel.peaks(chunk);
  for (uint16_t& base : bases) base += 1 - (1U << bits_of(format));
  return bases;
}

// The same, but it overlooks huge values that all lie in one half of the chunk.
Bases bases_at_lower_peaks(Format format, ConstBytes chunk, const Kernel& kernel) {
  static_assert(kChunkBytes / 2 % kTileBytes == 0);
  Bases bases = kernel.peaks(chunk.first(kChunkBytes / 2));
  const Bases others = kernel.peaks(chunk.last(kChunkBytes / 2));
  for (size_t row = 0; row < kBases; ++row) {
    bases[row] = std::min(bases[row], others[row]) + 1 - (1U << bits_of(format));
  }
  return bases;
}

// Picks bases so that each window covers the most values, in steps of half an exponent. Returns
// nothing if a window cannot cover a quarter of them, as with random data.
std::optional<Bases> bases_by_histogram(Format format, ConstBytes chunk) {
  constexpr unsigned kWindow = 16;
  const unsigned shift = bits_of(format) - 4;
  Bases bases{};
  for (size_t row = 0; row < kBases; ++row) {
    std::array<uint16_t, (0x10000 >> (bits_of(Format::kBf16) - 4))> counts{};
    unsigned top = kWindow - 1;
    unsigned left = 0;
    for (size_t at = row * kRowBytes; at < chunk.size(); at += kBases * kRowBytes) {
      for (size_t column = 0; column < kColumns; ++column, ++left) {
        const unsigned bin = std::rotl(load_word(&chunk[at], column), 1) >> shift;
        ++counts[bin];
        top = std::max(top, bin);
      }
    }
    unsigned bottom = top + 1 - kWindow;
    unsigned held = 0;
    for (unsigned bin = bottom; bin <= top; ++bin) held += counts[bin];
    unsigned best = bottom;
    unsigned most = held;
    const unsigned total = left;
    // Slide the window down until too few values remain to beat the best position.
    for (; bottom > 0 && left > most; --top) {
      left -= counts[top];
      held += counts[--bottom] - counts[top];
      best = held > most ? bottom : best;
      most = std::max(most, held);
    }
    if (most < total / 4) return std::nullopt;
    bases[row] = best << shift;
  }
  return bases;
}

// Packs the chunk that `rest` starts with.
void pack(Format format, const Bases& bases, ConstBytes rest, Bytes out, const Kernel& kernel,
          Outliers& outliers) {
  std::array<uint64_t, kChunkValues / 64> words{};
  for (size_t tile = 0; tile < chunk_bytes(rest.size()) / kTileBytes; ++tile) {
    const size_t at = tile * packed_tile_bytes(format);
    prefetch(rest, tile * kTileBytes + kChunkBytes, kTileBytes);
    prefetch(out, at + kChunkBytes, packed_tile_bytes(format));
    kernel.pack(format, bases, &rest[tile * kTileBytes], &out[at],
                reinterpret_cast<std::byte*>(words.data()) + tile * kRowBytes);
  }

  size_t count = 0;
  for (size_t word = 0; word < words.size(); ++word) {
    uint64_t flags = words[word];
    do {
#pragma GCC unroll 4
      for (size_t i = 0; i < Outliers::kBurst; ++i) {
        outliers.positions[count] = word * 64 + std::countr_zero(flags | uint64_t{1} << 63);
        count += static_cast<size_t>(flags != 0);
        flags &= flags - 1;
      }
    } while (flags != 0);
  }
  outliers.count = count;
}

void write_patches(Format format, ConstBytes chunk, Outliers& outliers, std::byte* out) {
  // Convert positions to indices in a separate loop, so that the compiler vectorises it.
  const std::span indices(outliers.positions.data(), outliers.count);
  for (uint16_t& at : indices) {
    at = (at & ~(kRows * kColumns - 1)) + at % kRows * kColumns + at / kRows % kColumns;
  }
  for (size_t i = 0; i < indices.size(); ++i) {
    const unsigned lost = (load_word(chunk.data(), indices[i]) & 0x7fffU) >> (bits_of(format) - 1);
    store_word(out, i, indices[i] | lost << kIndexBits);
  }
}

// Encodes the chunk that `rest` starts with.
std::optional<size_t> encode_chunk(Format format, ConstBytes rest, Bytes out,
                                   const Kernel& kernel) {
  const ConstBytes chunk = rest.first(chunk_bytes(rest.size()));
  const size_t fixed = sizeof(ChunkHeader) + packed_bytes(format, chunk.size());
  if (out.size() < fixed) return std::nullopt;
  const Bytes body = out.subspan(sizeof(ChunkHeader));

  Outliers outliers;
  Bases bases = bases_at_peaks(format, chunk, kernel);
  pack(format, bases, rest, body, kernel, outliers);
  const auto pack_with = [&](const Bases& other) {
    bases = other;
    pack(format, bases, rest, body, kernel, outliers);
  };
  // Many outliers suggest that a few huge values have pulled the windows above all the others. The
  // histogram always copes with that, but takes ten times as long as packing.
  if (const size_t values = chunk.size() / sizeof(uint16_t); outliers.count > values / 12) {
    if (chunk.size() == kChunkBytes) pack_with(bases_at_lower_peaks(format, chunk, kernel));
    if (outliers.count > values / 24) {
      if (const auto better = bases_by_histogram(format, chunk)) pack_with(*better);
    }
  }

  if (outliers.count > max_patches(format, chunk.size())) {
    if (out.size() < sizeof kVerbatim + chunk.size()) return std::nullopt;
    store_word(out.data(), 0, kVerbatim);
    std::ranges::copy(chunk, &out[sizeof kVerbatim]);
    return sizeof kVerbatim + chunk.size();
  }
  const size_t size = fixed + outliers.count * kPatchBytes;
  if (out.size() < size) return std::nullopt;
  const ChunkHeader header{static_cast<uint16_t>(outliers.count), bases};
  std::memcpy(out.data(), &header, sizeof header);
  write_patches(format, chunk, outliers, out.data() + fixed);
  return size;
}

}  // namespace

std::optional<size_t> encode(Format format, ConstBytes source, Bytes out, const Kernel& kernel) {
  size_t written = 0;
  while (const size_t chunk = chunk_bytes(source.size())) {
    const auto size = encode_chunk(format, source, out.subspan(written), kernel);
    if (!size) return std::nullopt;
    written += *size;
    source = source.subspan(chunk);
  }
  if (out.size() - written < source.size()) return std::nullopt;
  std::ranges::copy(source, out.subspan(written).begin());
  return written + source.size();
}

}  // namespace ctxmem::codec
