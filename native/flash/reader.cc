#include "flash/reader.h"

#include <algorithm>
#include <numeric>

#include "flash/compression.h"

namespace ctxmem::flash {
namespace {

constexpr size_t kBatchBlocks = 512;
// A gap up to this size is cheaper to read than to skip.
constexpr size_t kLongestGap = 64 * kKiB;
// A drive's reads are kept short, so that one is decoded while the next is in flight. A request to
// an object store costs too much for that.
constexpr size_t kLongestQueuedRead = 512 * kKiB;
// These bound what is in flight at once. A single record may be larger.
constexpr size_t kWindowBytes = 4 * kMiB;
constexpr size_t kWindowFiles = 16;

size_t alignment_of(const SegmentFiles::Segment& segment) {
  return segment.source->is_local() ? kAlignment : 1;
}

}  // namespace

void Reader::serve(TierPort& port, Tier tier, size_t batch_bytes, const Report& report) {
  while (const auto batch = port.take_loads(tier, batch_bytes, kBatchBlocks)) {
    try {
      const Result result =
          load({batch->origins, batch->rows, batch->segments, batch->pieces, batch->first_piece});
      for (const auto& [segment, trouble] : result.troubles) report(segment, trouble);
      port.loaded(*batch, result.outcomes);
    } catch (const std::bad_alloc&) {
      batch->abandon();  // its blocks count as unreadable
    }
  }
}

Reader::Result Reader::load(const Blocks& blocks) {
  const auto open = [&](size_t number, const SegmentKey& key, ConstBytes sealed) {
    return decode(blocks, number, key, sealed);
  };
  return read(blocks.rows, blocks.segments, open, true);
}

bool Reader::decode(const Blocks& blocks, size_t number, const SegmentKey& key, ConstBytes sealed) {
  const Row& row = blocks.rows[number];
  const std::string& space = blocks.origins[row.origin].space;
  const size_t first = blocks.first_piece[number];
  const auto pieces = blocks.pieces.subspan(first, blocks.first_piece[number + 1] - first);
  Bytes block = pieces.size() == 1 ? pieces[0] : whole_.take(row.size);
  const Codec codec{row.codec};
  const Bytes payload = codec == Codec::kRaw ? block : compressed_.take(sealed.size() - kTagBytes);
  if (!cipher_.open(key, row, space, sealed, payload)) return false;
  if (codec != Codec::kRaw && !decompress(codec, payload, block)) return false;
  if (pieces.size() == 1) return true;
  for (const Bytes piece : pieces) {
    std::ranges::copy(block.first(piece.size()), piece.begin());
    block = block.subspan(piece.size());
  }
  return true;
}

Reader::Result Reader::unseal(SegmentId segment, ManifestView manifest, Bytes out) {
  std::vector<Bytes> payloads;
  for (const Row& row : manifest.rows) {
    const size_t size = row.length - std::min<size_t>(row.length, kTagBytes);
    check(size <= out.size());
    payloads.push_back(out.first(size));
    out = out.subspan(size);
  }
  const auto open = [&](size_t number, const SegmentKey& key, ConstBytes sealed) {
    const Row& row = manifest.rows[number];
    return row.origin < manifest.origins.size() &&
           cipher_.open(key, row, manifest.origins[row.origin].space, sealed, payloads[number]);
  };
  return read(manifest.rows, std::vector(manifest.rows.size(), segment), open, false);
}

Reader::Result Reader::read(std::span<const Row> rows, std::span<const SegmentId> segments,
                            Open open, bool only_readable) {
  std::vector<uint32_t> order(rows.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](uint32_t i) { return std::pair(segments[i], rows[i].offset); });
  Job job{rows, std::move(open), {std::vector(rows.size(), Outcome::kFailed), {}}};

  const auto source_of = [](const Range& range) { return range.segment.source.get(); };
  moved_.clear();
  // A segment moves only from flash to the object tier, so this repeats at most once.
  for (auto ranges = plan(rows, segments, order); !ranges.empty();
       ranges = std::exchange(moved_, {})) {
    std::ranges::stable_sort(ranges, {}, source_of);
    for (auto first = ranges.begin(); first != ranges.end();) {
      const auto last = std::ranges::upper_bound(ranges, source_of(*first), {}, source_of);
      if (!only_readable || source_of(*first)->readable) read_from_one_source({first, last}, job);
      first = last;
    }
  }
  for (Scratch* scratch : {&stored_, &compressed_, &whole_}) scratch->trim();
  return std::move(job.result);
}

// Rows of a segment that has gone are left out, and so fail.
std::vector<Reader::Range> Reader::plan(std::span<const Row> rows,
                                        std::span<const SegmentId> segments,
                                        std::span<const uint32_t> order) {
  std::vector<Range> ranges;
  for (size_t first = 0, last = 0; first < order.size(); first = last) {
    const SegmentId id = segments[order[first]];
    const bool as_before = !ranges.empty() && ranges.back().id == id;
    auto segment = as_before ? ranges.back().segment : files_.find(id);
    const size_t longest =
        segment && segment->source->is_local() ? kLongestQueuedRead : kWindowBytes;
    const uint64_t start = rows[order[first]].offset;
    uint64_t end = start + rows[order[first]].length;
    for (last = first + 1; last < order.size() && segments[order[last]] == id; ++last) {
      const Row& row = rows[order[last]];
      const uint64_t row_end = uint64_t{row.offset} + row.length;
      if (row.offset > end + kLongestGap || row_end - start > longest) break;
      end = std::max(end, row_end);
    }
    if (segment) {
      const uint64_t aligned = round_down(start, alignment_of(*segment));
      ranges.push_back({id, std::move(*segment), order.subspan(first, last - first), aligned, end});
    }
  }
  return ranges;
}

void Reader::read_from_one_source(std::span<const Range> ranges, Job& job) {
  std::optional<Source::ReadPermit> permit;
  try {
    permit.emplace(*ranges.front().segment.source);
  } catch (const std::system_error&) {
    job.result.troubles[ranges.front().id].error = std::current_exception();
    return;
  }
  while (!ranges.empty()) ranges = ranges.subspan(read_window(ranges, job));
}

// Reads as many of the first ranges as may be in flight together, and returns their number.
size_t Reader::read_window(std::span<const Range> ranges, Job& job) {
  const auto bytes_of = [](const Range& range) {
    return round_up(range.end - range.start, alignment_of(range.segment));
  };
  size_t count = 1;
  size_t bytes = bytes_of(ranges[0]);
  for (size_t files = 1; count < std::min(ranges.size(), ReadQueue::kDepth); ++count) {
    files += ranges[count].id != ranges[count - 1].id ? 1 : 0;
    if (files > kWindowFiles || bytes + bytes_of(ranges[count]) > kWindowBytes) break;
    bytes += bytes_of(ranges[count]);
  }

  Bytes memory = stored_.take(bytes);
  std::vector<Read> reads;
  for (const Range& range : ranges.first(count)) {
    Read& read = reads.emplace_back(
        Read{nullptr, range.start, memory.first(bytes_of(range)), range.end - range.start});
    memory = memory.subspan(read.into.size());
    try {
      read.file = files_.open(range.id, range.segment);
    } catch (const std::exception&) {
      read.error = std::current_exception();
    }
  }
  queue_.run(reads, [&](size_t i) { deliver(ranges[i], reads[i], job); });
  return count;
}

void Reader::deliver(const Range& range, const Read& read, Job& job) {
  if (read.error) {
    auto now = files_.find(range.id);
    if (now && now->serial == range.segment.serial && now->source != range.segment.source) {
      moved_.emplace_back(range).segment = std::move(*now);
    } else if (SegmentErrors& trouble = job.result.troubles[range.id]; !trouble.error) {
      trouble.error = read.error;
    }
    return;
  }
  range.segment.source->bytes_read += std::min(read.got, read.needed);
  for (const uint32_t number : range.rows) {
    const Row& row = job.rows[number];
    const size_t at = row.offset - range.start;
    const bool intact = row.length > kTagBytes && at + row.length <= read.got &&
                        job.open(number, range.segment.key, read.into.subspan(at, row.length));
    job.result.outcomes[number] = intact ? Outcome::kFilled : Outcome::kDamaged;
    if (!intact) ++job.result.troubles[range.id].damaged_blocks;
  }
}

}  // namespace ctxmem::flash
