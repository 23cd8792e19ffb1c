#include "dram/snapshot.h"

#include <algorithm>

#include "base/check.h"
#include "base/checksum.h"

namespace ctxmem {
namespace {

struct SnapshotCopy {
  uint32_t checksum;  // of the next two fields and of `length` bytes
  uint32_t length;
  uint64_t serial;
  std::array<char, kMaxSnapshotBytes> bytes;

  uint32_t expected_checksum() const {
    const ConstBytes all = std::as_bytes(std::span(this, 1));
    return Checksum()
        .add(all.subspan(sizeof checksum, sizeof length + sizeof serial + length))
        .value();
  }
  uint64_t serial_if_whole() const {
    return length <= bytes.size() && checksum == expected_checksum() ? serial : 0;
  }
};

// The start of the header space belongs to the RecordTable.
constexpr size_t kFirstCopy = 4 * kKiB;
static_assert(kFirstCopy + 2 * sizeof(SnapshotCopy) <= ArenaFile::kHeaderSpace);

std::pair<SnapshotCopy*, SnapshotCopy*> older_and_newer(const ArenaFile& file) {
  auto* first = reinterpret_cast<SnapshotCopy*>(&file.header_space()[kFirstCopy]);
  SnapshotCopy* second = first + 1;
  if (first->serial_if_whole() > second->serial_if_whole()) std::swap(first, second);
  return {first, second};
}

}  // namespace

void save_snapshot(ArenaFile& file, std::string_view bytes) {
  check(bytes.size() <= kMaxSnapshotBytes);
  const auto [older, newer] = older_and_newer(file);
  older->serial = newer->serial_if_whole() + 1;
  older->length = static_cast<uint32_t>(bytes.size());
  std::ranges::copy(bytes, older->bytes.begin());
  older->checksum = older->expected_checksum();
}

std::string load_snapshot(const ArenaFile& file) {
  const SnapshotCopy& newer = *older_and_newer(file).second;
  return newer.serial_if_whole() > 0 ? std::string(newer.bytes.data(), newer.length) : "";
}

}  // namespace ctxmem
