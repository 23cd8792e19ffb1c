// Lossless compression of blocks. Every call is thread-safe.
#pragma once

#include <optional>

#include "base/bytes.h"

namespace ctxmem::flash {

// These values are stored on disk, so a new format needs a new value. kBf16 and kFp16 are streams
// of codec/codec.h. kLz4 is one LZ4 block without a size prefix, and kZstd is one Zstandard frame.
enum class Codec : uint8_t { kRaw = 0, kBf16 = 1, kFp16 = 2, kLz4 = 3, kZstd = 4 };

// Throws std::runtime_error if a library that some codec needs is missing.
void require_codecs();

// Compresses into `out`, which is as long as `source`, and returns the compressed size. Nothing
// means that the block should be stored raw, and leaves `out` undefined.
std::optional<size_t> compress(Codec codec, ConstBytes source, Bytes out);

// False unless `source` is well formed and fills `out` exactly. It is safe on any input and any
// value of `codec`, but does not detect damage that leaves the encoding well formed.
[[nodiscard]] bool decompress(Codec codec, ConstBytes source, Bytes out);

}  // namespace ctxmem::flash
