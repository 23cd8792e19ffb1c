// A node's start, given a DRAM file with any records and any policy state. Their checksums are
// right, since the fuzzer would never get past them otherwise, and then some bytes are damaged.
#include <sys/mman.h>

#include "base/checksum.h"
#include "dram/record_formats.h"
#include "dram/snapshot.h"
#include "fuzz/inventor.h"
#include "store/store.h"

using namespace ctxmem;
using Buffer = std::vector<std::byte>;

constexpr size_t kCapacity = 16 * size_t{kFuzzBlock};
constexpr uint8_t kKeys = 12;

static Key key_of(uint8_t number) { return std::bit_cast<Key>(std::array<uint64_t, 2>{number, 0}); }

static void append(Buffer& body, const auto& value) {
  std::ranges::copy(std::as_bytes(std::span(&value, 1)), back_inserter(body));
}

// The arena holds zeros, so a block with the checksum of zeros is intact.
static Buffer block_record(Inventor& input) {
  const uint32_t pieces = 1 + input.below(3);
  const uint32_t size = input.seldom() ? input.any<uint32_t>() : pieces * kFuzzBlock;
  const uint32_t checksum = Checksum().add(Buffer(size_t{pieces} * kFuzzBlock)).value();
  Buffer body;
  append(body, records::BlockHead{key_of(input.below(kKeys)), key_of(input.below(kKeys)),
                                  input.below(8), input.below(8), size, checksum + input.seldom()});
  for (uint32_t i = 0; i < pieces; ++i) {
    const auto usual = records::Piece::of({kFuzzBlock, input.below(17) * size_t{kFuzzBlock}});
    append(body, input.seldom() ? input.any<uint64_t>() : usual.bits);
  }
  return body;
}

static void add_record(Inventor& input, RecordTable& table) {
  const uint32_t kind = RecordTable::kFirstKind + input.below(5);
  Buffer body;
  if (input.seldom()) {
    body = input.ConsumeBytes<std::byte>(input.below(200));
  } else if (kind == records::kBlockKind) {
    body = block_record(input);
  } else if (kind == records::kLabelKind) {
    append(body, records::LabelHead{input.any<uint64_t>(), input.below(3)});
    append(body, std::array{'s', 's'});
  } else if (kind == records::kSpaceKind) {
    append(body, input.ConsumeBool() ? 'a' : 'b');
  } else {
    append(body, input.any<uint64_t>());
  }
  table.add(kind, input.any<uint64_t>() % (uint64_t{1} << RecordTable::kStampBits), body);
}

static void write_file(Inventor& input, int fd) {
  ArenaFile file(kCapacity, fd);
  RecordTable table(file);
  table.load([](const RecordTable::Record&) {});
  for (int count = input.below(40); count > 0; --count) add_record(input, table);
  while (input.seldom()) {
    const auto at = input.ConsumeIntegralInRange<size_t>(0, 60 * RecordTable::kSlotBytes);
    file.record_area()[at] = input.any<std::byte>();
  }
  std::string policy = PolicySnapshot{input.any<uint8_t>(), 10, 10, {}}.encode();
  while (input.seldom()) {
    const auto at = input.ConsumeIntegralInRange<size_t>(0, policy.size() / sizeof(float) - 1);
    input.ConsumeData(&policy[at * sizeof(float)], sizeof(float));
  }
  save_snapshot(file, policy);
}

// Returns how many records the start found damaged.
static uint64_t start_and_use(Inventor& input, int fd) {
  uint64_t now_ms = 20;
  Store store({.capacity = kCapacity, .max_blocks = 16, .dram_fd = fd}, [&] { return ++now_ms; });
  const auto is_void = [](const std::string& space, const Label&, uint64_t) {
    return space == "b";
  };
  const Recovery::Report report = store.recovery().restore(input.below(4), is_void);
  std::vector<Key> keys;
  for (uint8_t number = 0; number < kKeys; ++number) keys.push_back(key_of(number));
  for (const std::string_view space : {"a", "b"}) {
    store.lookup(space, keys);
    store.read(space, keys);
  }
  if (input.ConsumeBool()) store.tier_port().purge({.session = "s"});

  const std::vector<uint32_t> sizes(input.below(kKeys), 2 * kFuzzBlock);
  Reservation room = store.reserve({"c", {}, true, {}, Keys(keys).first(sizes.size()), sizes}, {});
  store.commit(room);
  const Store::Counters left = store.counters();
  check(left.at("pins") == 0 && left.at("dram_bytes") + left.at("dram_free_bytes") == kCapacity);
  return report.damaged_records;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Inventor input(data, size);
  const Fd file(memfd_create("fuzz", MFD_CLOEXEC));
  write_file(input, file.get());
  start_and_use(input, file.get());
  check(start_and_use(input, file.get()) == 0);  // A start leaves no damage behind.
  return 0;
}
