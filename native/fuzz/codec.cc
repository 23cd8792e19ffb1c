// Every kernel decodes any bytes alike, and encodes any values to the same bytes, without loss.
#include "codec/codec.h"

#include "fuzz/inventor.h"

using namespace ctxmem;
using Buffer = std::vector<std::byte>;

static std::optional<Buffer> decoded(codec::Format format, const Buffer& source, size_t size) {
  std::optional<Buffer> first;
  for (const codec::Kernel& kernel : codec::kernels()) {
    std::optional<Buffer> out = Buffer(size);
    if (!codec::decode(format, source, *out, kernel)) out.reset();
    check(&kernel == codec::kernels().data() || out == first);
    first = std::move(out);
  }
  return first;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Inventor input(data, size);
  const auto format = input.ConsumeBool() ? codec::Format::kBf16 : codec::Format::kFp16;
  const auto length = input.ConsumeIntegralInRange<size_t>(0, input.seldom() ? 20 * kKiB : kKiB);
  const auto room = input.ConsumeIntegralInRange<size_t>(0, 2 * length + 64);
  const auto damage = input.ConsumeIntegral<uint32_t>();
  const Buffer given = input.ConsumeRemainingBytes<std::byte>();
  decoded(format, given, length);

  Buffer values(length);
  for (size_t i = 0; !given.empty() && i < length; ++i) values[i] = given[i % given.size()];
  std::optional<Buffer> first;
  for (const codec::Kernel& kernel : codec::kernels()) {
    Buffer out(room);
    const auto used = codec::encode(format, values, out, kernel);
    if (!used) return 0;
    out = Buffer(out.begin(), out.begin() + static_cast<ptrdiff_t>(*used));
    check(!first || out == first);
    first = std::move(out);
  }
  check(decoded(format, *first, length) == values);
  if (!first->empty()) (*first)[(damage >> 8) % first->size()] ^= static_cast<std::byte>(damage);
  decoded(format, *first, length);
  return 0;
}
