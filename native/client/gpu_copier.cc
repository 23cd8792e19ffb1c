#include "client/gpu_copier.h"

#include "base/ranges.h"

namespace ctxmem {
namespace {

// A copy is cut into rows of this size, so that a few large pages still occupy the whole GPU.
constexpr size_t kRowCopyBytes = 64 * kKiB;
// That is a window of 4,096 blocks in 128 parts.
constexpr size_t kMaxRows = size_t{1} << 19;
constexpr size_t kLeastTableBytes = 256 * kKiB;

}  // namespace

void GpuCopier::copy(std::span<const Bytes> from, std::span<const Bytes> to) {
  RangeCursor sources(from);
  for (RangeCursor targets(to); targets.left() > 0;) {
    const size_t size = std::min({sources.front().size(), targets.front().size(), kRowCopyBytes});
    copies_.push_back({address_of(sources.take_front(size).data()),
                       address_of(targets.take_front(size).data()), size, 0});
  }
}

// The kernel stores whole 16-bit values.
bool GpuCopier::can_decode(const Layout& layout, wire::Span span) {
  const auto even = [](const Layout::Part& part) {
    return (part.base | static_cast<uint64_t>(part.stride) | part.page_bytes) % 2 == 0;
  };
  return driver_.has_kernels() && span.offset % 2 == 0 && std::ranges::all_of(layout.parts, even);
}

// The size of each unit is checked here, so the kernel stays inside it whatever it contains.
bool GpuCopier::decode(size_t block, const packed::Excerpt& excerpt, Bytes body,
                       std::span<const Bytes> to) {
  const codec::Format format = excerpt.format().value();
  RangeCursor targets(to);
  for (size_t number = 0; number < excerpt.units(); ++number) {
    const packed::Excerpt::Unit unit = excerpt.unit(number);
    const size_t chunk = codec::chunk_bytes(unit.bytes);
    const size_t tail = unit.bytes - chunk;
    const size_t least = chunk == 0 ? 0 : sizeof(codec::ChunkHeader) + packed_bytes(format, chunk);
    const size_t most = chunk == 0 ? 0 : sizeof codec::kVerbatim + chunk;
    const size_t stored = unit.stored_bytes - tail;
    if (unit.stored_bytes < tail + least || stored > most || stored % 2 != 0) return false;

    size_t at = unit.first;
    for (const size_t end = std::min(unit.end, chunk); at < end;) {
      const Bytes target = targets.take_front(std::min(end - at, targets.front().size()));
      const uint64_t shape = at | (at + target.size()) << 16 | stored << 32 |
                             chunk / codec::kTileBytes << 48 | uint64_t{bits_of(format)} << 56;
      units_.push_back(
          {address_of(&body[unit.stored_at]), address_of(target.data()) - at, shape, 0});
      block_of_unit_.push_back(block);
      at += target.size();
    }
    if (at < unit.end) {
      const std::array rest{body.subspan(unit.stored_at + stored + (at - chunk), unit.end - at)};
      copy(rest, targets.take(unit.end - at));
    }
  }
  return true;
}

bool GpuCopier::full() const { return copies_.size() + units_.size() >= kMaxRows; }

std::vector<size_t> GpuCopier::run() {
  const size_t rows = copies_.size() + units_.size();
  if (rows == 0) return {};
  const size_t size = std::max(kLeastTableBytes, std::bit_ceil(rows * sizeof(GpuDriver::Row)));
  if (!table_ || table_->region()->bytes().size() < size) table_.emplace(driver_, size);
  const std::span table(reinterpret_cast<GpuDriver::Row*>(table_->region()->bytes().data()), rows);
  std::ranges::copy(units_, std::ranges::copy(copies_, table.begin()).out);
  const auto units = table.last(units_.size());
  driver_.run(table.first(copies_.size()), units);

  std::vector<size_t> malformed;
  for (size_t i = 0; i < units.size(); ++i) {
    if (units[i].malformed != 0) malformed.push_back(block_of_unit_[i]);
  }
  clear();
  return malformed;
}

void GpuCopier::clear() {
  copies_.clear();
  units_.clear();
  block_of_unit_.clear();
}

}  // namespace ctxmem
