// The flash reader, given a segment with any edits, any rows, short reads and errors. A block that
// it fills has the bytes that were written. Payloads are also edited before they are sealed, since
// the cipher would keep the fuzzer away from the decoders.
#include "fuzz/inventor.h"
#include "tests/memory_segment.h"

using namespace ctxmem;
using namespace ctxmem::flash;

namespace {

void edit(Inventor& input, std::vector<std::byte>& bytes) {
  for (int edits = input.below(4); edits > 0 && !bytes.empty(); --edits) {
    const auto at = input.ConsumeIntegralInRange<size_t>(0, bytes.size() - 1);
    input.seldom() ? bytes.resize(at) : void(bytes[at] = input.any<std::byte>());
  }
}

void edit(Inventor& input, Row& row) {
  const auto change = [&](uint32_t& field, uint32_t most) {
    if (input.seldom()) field = input.ConsumeIntegralInRange<uint32_t>(0, most);
  };
  change(row.offset, input.seldom() ? UINT32_MAX : 64 * kKiB);
  change(row.length, input.seldom() ? 8 * kMiB : 16 * kKiB);
  change(row.size, 16 * kKiB);
  change(row.origin, 1);
  if (input.seldom()) input(row.codec);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Inventor input(data, size);
  MemorySegment segment({.master = {1}, .salt = {2}, .encrypts = input.ConsumeBool()});
  std::vector<bool> tampered;
  for (int blocks = input.below(6); blocks >= 0; --blocks) {
    tampered.push_back(input.ConsumeBool());
    const Codec codec{input.below(5)};
    segment.add(codec, input.ConsumeIntegralInRange<uint32_t>(1, 9000), input.below(2),
                [&](std::vector<std::byte>& payload) {
                  if (tampered.back()) edit(input, payload);
                });
  }
  edit(input, segment.source->bytes);
  if (input.seldom()) segment.source->longest_read = input.ConsumeIntegralInRange(64, 9000);
  if (input.seldom()) segment.source->bad_offset = input.ConsumeIntegral<uint16_t>();

  std::vector<size_t> numbers(input.below(8));
  std::vector<Row> rows;
  std::vector<SegmentId> segments;
  for (size_t& number : numbers) {
    number = input.below(segment.rows.size());
    edit(input, rows.emplace_back(segment.rows[number]));
    segments.push_back(input.seldom() ? 2 : 1);
  }
  SegmentFiles files;
  files.set(1, {MemorySegment::kSerial, segment.key, segment.source});
  Reader reader(files);
  Destination destination(rows, input.ConsumeIntegral<uint16_t>());
  const Reader::Result result = destination.load(reader, segment.origins, rows, segments);
  for (size_t i = 0; i < rows.size(); ++i) {
    if (result.outcomes[i] != Reader::Outcome::kFilled || tampered[numbers[i]]) continue;
    check(destination.block(i) ==
          MemorySegment::block_of(numbers[i], segment.rows[numbers[i]].size));
  }

  size_t bytes = 0;
  for (const Row& row : rows) bytes += row.length - std::min<size_t>(row.length, kTagBytes);
  std::vector<std::byte> payloads(bytes);
  reader.unseal(1, {segment.origins, rows}, payloads);
  return 0;
}
