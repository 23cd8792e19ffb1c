// A packed block, given any bytes: the node's excerpt, and the client's decoding on a CPU and a
// GPU.
#include "base/ranges.h"
#include "client/gpu_copier.h"
#include "fuzz/inventor.h"

using namespace ctxmem;
using Buffer = std::vector<std::byte>;

// Touches all that the kernels may, so that the sanitizer sees any row that strays.
class TouchingDriver final : public GpuDriver {
 public:
  bool has_kernels() override { return true; }
  void pin(Bytes /*memory*/) override {}
  void unpin(Bytes /*memory*/) noexcept override {}
  bool await_caller() override { return true; }
  void run(std::span<Row> copies, std::span<Row> units) override {
    for (const Row& row : copies)
      std::memcpy(pointer_at(row.target), pointer_at(row.source), row.shape);
    for (const Row& row : units) {
      const uint16_t first = row.shape, end = row.shape >> 16, stored = row.shape >> 32;
      const Buffer read(pointer_at(row.source), pointer_at(row.source) + stored);
      std::memset(pointer_at(row.target + first), static_cast<int>(read.back()), end - first);
    }
  }
};

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static TouchingDriver driver;
  static GpuCopier gpu(driver);
  Inventor input(data, size);
  const auto format = input.ConsumeBool() ? codec::Format::kBf16 : codec::Format::kFp16;
  const auto length = input.ConsumeIntegralInRange<size_t>(1, 13 * kKiB);
  const packed::Range range{input.ConsumeIntegralInRange<size_t>(0, length),
                            input.ConsumeIntegralInRange<size_t>(1, length)};
  std::vector<std::pair<uint16_t, std::byte>> damage(input.below(4));
  for (auto& [at, change] : damage)
    std::tie(at, change) = std::pair(input.any<uint16_t>(), input.any<std::byte>());
  const bool as_given = input.seldom();
  Buffer stored = input.ConsumeRemainingBytes<std::byte>();
  if (stored.empty()) return 0;

  Buffer contents(length);
  for (size_t i = 0; i < length; ++i) contents[i] = stored[i % stored.size()];
  if (!as_given) {
    Buffer room(packed::kHeaderBytes + length);
    const size_t used = packed::pack(format, std::array{Bytes(contents)}, room);
    stored = Buffer(room.begin(), room.begin() + static_cast<ptrdiff_t>(used));
  }
  for (const auto& [at, change] : damage) stored[at % stored.size()] ^= change;

  const auto pieces = packed::excerpt_of(std::array{Bytes(stored)}, range);
  check(RangeCursor(pieces).left() <= packed::max_excerpt_bytes(range));
  const auto excerpt = packed::Excerpt::open(pieces, range);
  Buffer out(excerpt ? excerpt->size() : 0);
  const std::array targets{Bytes(out)};
  const bool decoded = excerpt && excerpt->decode(targets, false);
  if (!as_given && damage.empty()) {
    check(decoded &&
          std::ranges::equal(out, std::span(contents).subspan(range.offset, out.size())));
  }
  if (excerpt && excerpt->format()) {
    check(gpu.decode(0, *excerpt, excerpt->body().front(), targets) || !decoded);
    gpu.run();
  }
  return 0;
}
