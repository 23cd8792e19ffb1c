// The exponent codec, for 16-bit floats. docs/compression.md gives its format.
#pragma once

#include <optional>

#include "codec/kernel.h"

namespace ctxmem::codec {

// Both functions accept any length and alignment. `source` and `out` must not overlap.

// Returns the encoded size, or nothing if `out` is too short for it.
std::optional<size_t> encode(Format format, ConstBytes source, Bytes out,
                             const Kernel& kernel = kernels().back());

// Returns false unless `source` is well formed and fills `out` exactly. Safe on any input.
[[nodiscard]] bool decode(Format format, ConstBytes source, Bytes out,
                          const Kernel& kernel = kernels().back());

}  // namespace ctxmem::codec
