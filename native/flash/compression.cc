#include "flash/compression.h"

#include <algorithm>
#include <climits>
#include <memory>

#include "base/check.h"
#include "base/shared_library.h"
#include "codec/codec.h"
#include "codec/saving.h"

namespace ctxmem::flash {
namespace {

constexpr int kZstdLevel =
    1;  // the gain on KV comes from the entropy coder, which all levels share
constexpr size_t kSampleBytes = 8192;
constexpr size_t kMostSamples = 4;

// These functions belong to the stable interfaces of lz4.h and zstd.h.
struct Lz4 {
  using Call = int(const std::byte* source, std::byte* out, int source_size, int out_size);

  static const Lz4& get() {
    static const Lz4 kLoaded;
    return kLoaded;
  }

  SharedLibrary library{"liblz4.so.1", "liblz4-1"};
  Call* compress = library.find<Call>("LZ4_compress_default");
  Call* decompress = library.find<Call>("LZ4_decompress_safe");
};

struct Zstd {
  using Create = void*();
  using Free = size_t(void*);
  using Compress = size_t(void*, void* out, size_t, const void* source, size_t, int level);
  using Decompress = size_t(void*, void* out, size_t, const void* source, size_t);
  using IsError = unsigned(size_t);
  using Context = std::unique_ptr<void, Free*>;

  static const Zstd& get() {
    static const Zstd kLoaded;
    return kLoaded;
  }

  Context context(const std::string& kind) const {
    Context made(library.find<Create>("ZSTD_create" + kind)(),
                 library.find<Free>("ZSTD_free" + kind));
    if (!made) throw std::bad_alloc();
    return made;
  }

  SharedLibrary library{"libzstd.so.1", "libzstd1"};
  Compress* compress = library.find<Compress>("ZSTD_compressCCtx");
  Decompress* decompress = library.find<Decompress>("ZSTD_decompressDCtx");
  IsError* is_error = library.find<IsError>("ZSTD_isError");
};

codec::Format format_of(Codec codec) {
  return codec == Codec::kBf16 ? codec::Format::kBf16 : codec::Format::kFp16;
}

int int_size(ConstBytes bytes) { return static_cast<int>(std::min<size_t>(bytes.size(), INT_MAX)); }

std::optional<size_t> shrink(Codec codec, ConstBytes source, Bytes out) {
  const Bytes room = out.first(codec::worthwhile_size(source.size()));
  if (codec == Codec::kLz4) {
    const int size =
        Lz4::get().compress(source.data(), room.data(), int_size(source), int_size(room));
    return size > 0 ? std::optional<size_t>(size) : std::nullopt;
  }
  if (codec == Codec::kZstd) {
    const Zstd& zstd = Zstd::get();
    thread_local const Zstd::Context context = zstd.context("CCtx");
    const size_t size = zstd.compress(context.get(), room.data(), room.size(), source.data(),
                                      source.size(), kZstdLevel);
    return zstd.is_error(size) != 0 ? std::nullopt : std::optional(size);
  }
  return codec::encode(format_of(codec), source, room);
}

// Whether any of a few samples shrinks. They cover at most an eighth of the block, so small blocks
// pass untested.
bool looks_compressible(Codec codec, ConstBytes source, Bytes scratch) {
  const size_t count = std::min(kMostSamples, source.size() / (8 * kSampleBytes));
  return count == 0 ||
         codec::any_sample_shrinks(source.size() / kSampleBytes, count, [&](size_t piece) {
           return shrink(codec, source.subspan(piece * kSampleBytes, kSampleBytes), scratch)
               .has_value();
         });
}

}  // namespace

void require_codecs() {
  Lz4::get();
  Zstd::get();
}

std::optional<size_t> compress(Codec codec, ConstBytes source, Bytes out) {
  check(out.size() == source.size());
  if (codec == Codec::kRaw || source.empty() || !looks_compressible(codec, source, out)) {
    return std::nullopt;
  }
  return shrink(codec, source, out);
}

bool decompress(Codec codec, ConstBytes source, Bytes out) {
  switch (codec) {
    case Codec::kRaw:
      if (source.size() != out.size()) return false;
      std::ranges::copy(source, out.begin());
      return true;
    case Codec::kBf16:
    case Codec::kFp16:
      return codec::decode(format_of(codec), source, out);
    case Codec::kLz4:
      return Lz4::get().decompress(source.data(), out.data(), int_size(source), int_size(out)) ==
             std::ssize(out);
    case Codec::kZstd: {
      const Zstd& zstd = Zstd::get();
      thread_local const Zstd::Context context = zstd.context("DCtx");
      return zstd.decompress(context.get(), out.data(), out.size(), source.data(), source.size()) ==
             out.size();
    }
  }
  return false;
}

}  // namespace ctxmem::flash
