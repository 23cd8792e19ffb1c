#include "flash/writer.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <thread>

namespace ctxmem::flash {
namespace {

struct ExtentHead {
  std::array<char, 8> magic{'C', 'T', 'X', 'M', 'E', 'M', 'E', 'X'};
  uint32_t length = 0;
  uint32_t manifest_offset = 0;
  uint32_t manifest_length = 0;
};
static_assert(sizeof(ExtentHead) == 20);

constexpr size_t kHeaderBytes = kAlignment;
// This bounds a manifest, and with it one write to the index.
constexpr size_t kMaxFooterBytes = 4 * kMiB;
// Between calls, the caller counts the bytes and notices a new key or a failed volume.
constexpr Millis kTimePerCall{250};
constexpr size_t kBytesPerYield = 256 * kKiB;
constexpr size_t kMaxKnownCodecs = 1024;

size_t footer_bytes(size_t manifest_bytes) {
  return round_up(sizeof(ExtentHead) + manifest_bytes + kTagBytes + sizeof(uint32_t), kAlignment);
}

}  // namespace

Writer::SpaceNeeded Writer::SpaceNeeded::of(std::span<const Origin> origins, size_t rows,
                                            size_t payload_bytes) {
  const size_t manifest = manifest_bytes(origins, rows);
  return {footer_bytes(manifest + payload_bytes + rows * kTagBytes), manifest};
}

size_t Writer::SpaceNeeded::segment_bytes() const {
  return kHeaderBytes + extent + footer_bytes(manifest);
}

Writer::Sink Writer::sink_for(int fd) {
  return [fd](ConstBytes bytes, uint64_t offset) {
    while (!bytes.empty()) {
      const ssize_t written = pwrite(fd, bytes.data(), bytes.size(), static_cast<off_t>(offset));
      if (written < 0 && errno == EINTR) continue;
      if (written == 0) errno = EIO;
      if (written <= 0) throw_errno("write");
      bytes = bytes.subspan(written);
      offset += written;
    }
  };
}

void Writer::begin(SegmentId segment, const SegmentKey& key, uint64_t size, Sink sink) {
  manifests_ = Cipher::derive(key, kManifestPurpose);
  segment_ = segment;
  key_ = key;
  sink_ = std::move(sink);
  size_ = size;
  length_ = kHeaderBytes;
  manifest_bytes_ = 0;
  origins_.clear();
  origin_numbers_.clear();
  rows_.clear();
}

bool Writer::fits(const SpaceNeeded& need) const {
  const size_t footer = footer_bytes(manifest_bytes_ + need.manifest);
  return length_ + need.extent + footer <= size_ && (rows_.empty() || footer <= kMaxFooterBytes);
}

std::optional<Writer::SpaceNeeded> Writer::need_of(TierPort& port, Batch& batch,
                                                   const Admission& admission) {
  const Admitted admitted = admit(port, batch, admission);
  if (!admitted.rows.empty()) return admitted.need;
  write_batch(port, batch, admitted);
  return std::nullopt;
}

void Writer::write_behind(TierPort& port, Batch& batch, const Admission& admission, uint64_t purges,
                          size_t extent_bytes) {
  const auto give_way = Steady::now() + kTimePerCall;
  std::unique_ptr<Batch> more;
  for (Batch* next = &batch; next != nullptr; next = more.get()) {
    Admitted admitted = admit(port, *next, admission);
    if (!admitted.rows.empty() && !fits(admitted.need)) return port.put_back(*next);
    write_batch(port, *next, std::move(admitted));
    if (Steady::now() >= give_way) return;
    more = port.take_more_dirty(extent_bytes, kMaxExtentBlocks, purges);
  }
}

void Writer::write_batch(TierPort& port, Batch& batch, Admitted admitted) {
  auto& [origins, rows, numbers, need, refusals] = admitted;
  std::vector<Row> placed(batch.rows.size());
  try {
    const auto pack_row = [&](Row& row, size_t i) { return pack(batch, admitted.numbers[i], row); };
    if (!rows.empty()) write_records({origins, rows}, need, pack_row);
  } catch (...) {
    port.put_back(batch);
    throw;
  }
  for (size_t i = 0; i < rows.size(); ++i) placed[numbers[i]] = rows[i];
  refusals_.oversized += refusals.oversized;
  refusals_.turned_away += refusals.turned_away;
  port.written(batch, segment_, placed);
}

Writer::Admitted Writer::admit(TierPort& port, const Batch& batch, const Admission& admission) {
  const std::vector<Worth> worth = port.appraise(batch);
  Admitted admitted;
  auto& [origins, rows, numbers, need, refusals] = admitted;
  size_t bytes = 0;
  for (size_t i = 0; i < batch.rows.size(); ++i) {
    const Row& row = batch.rows[i];
    if (worth[i] == Worth::kDead) continue;
    const bool oversized = row.size > admission.largest_block;
    const bool turned_away = !oversized && static_cast<int>(worth[i]) < admission.least_worth;
    refusals.oversized += oversized ? 1 : 0;
    refusals.turned_away += turned_away ? 1 : 0;
    if (oversized || turned_away) continue;
    // Only these rows' origins are taken, since a purged block's names must not be written either.
    if (numbers.empty() || batch.rows[numbers.back()].origin != row.origin) {
      origins.push_back(batch.origins[row.origin]);
    }
    rows.emplace_back(row).origin = static_cast<uint32_t>(origins.size() - 1);
    numbers.push_back(i);
    bytes += row.size;
  }
  need = SpaceNeeded::of(origins, rows.size(), bytes);
  return admitted;
}

ConstBytes Writer::pack(const Batch& batch, size_t number, Row& row) {
  const size_t first = batch.first_piece[number];
  const auto pieces = std::span(batch.pieces).subspan(first, batch.first_piece[number + 1] - first);
  const Bytes block = pieces.size() == 1 ? pieces[0] : gathered_.take(row.size);
  if (pieces.size() > 1) {
    auto end = block.begin();
    for (const Bytes piece : pieces) end = std::ranges::copy(piece, end).out;
  }
  const Codec codec = codec_for(batch.origins[batch.rows[number].origin].space);
  const Bytes packed = codec == Codec::kRaw ? block : compressed_.take(block.size());
  const auto size = compress(codec, block, packed);
  row.codec = static_cast<uint8_t>(size ? codec : Codec::kRaw);
  return size ? packed.first(*size) : block;
}

Codec Writer::codec_for(const std::string& space) {
  if (const auto known = codecs_.find(space); known != codecs_.end()) return known->second;
  if (codecs_.size() == kMaxKnownCodecs) codecs_.clear();
  return codecs_.emplace(space, choose_(space)).first->second;
}

void Writer::append(ManifestView manifest, std::span<const ConstBytes> payloads) {
  check(payloads.size() == manifest.rows.size());
  size_t bytes = 0;
  for (const ConstBytes payload : payloads) bytes += payload.size();
  write_records(manifest, SpaceNeeded::of(manifest.origins, payloads.size(), bytes),
                [&](Row&, size_t i) { return payloads[i]; });
}

void Writer::write_records(ManifestView manifest, const SpaceNeeded& need, const Pack& pack) {
  check(fits(need));
  const Bytes memory = extent_.take(need.extent);
  size_t at = sizeof(ExtentHead);
  for (size_t i = 0; i < manifest.rows.size(); ++i) {
    Row& row = manifest.rows[i];
    const ConstBytes payload = pack(row, i);
    row.offset = static_cast<uint32_t>(length_ + at);
    row.length = static_cast<uint32_t>(payload.size() + kTagBytes);
    // The scheduler lets a woken thread wait out our slice, and that may be a get from DRAM. So we
    // yield between records, and between compressing and encrypting a large one.
    if (row.length >= kBytesPerYield) std::this_thread::yield();
    records_.seal(key_, row, manifest.origins[row.origin].space, payload,
                  memory.subspan(at, row.length));
    if ((at + row.length) / kBytesPerYield > at / kBytesPerYield) std::this_thread::yield();
    at += row.length;
  }
  write_extent(memory, at, manifest.origins, manifest.rows);

  std::vector<uint32_t> numbers;
  for (const Origin& origin : manifest.origins) {
    const auto [known, is_new] = origin_numbers_.try_emplace(
        {origin.space, origin.label}, static_cast<uint32_t>(origins_.size()));
    if (is_new) origins_.push_back(origin);
    numbers.push_back(known->second);
  }
  for (const Row& row : manifest.rows) rows_.emplace_back(row).origin = numbers[row.origin];
  manifest_bytes_ += need.manifest;
}

void Writer::write_footer() {
  const Bytes memory = extent_.take(footer_bytes(manifest_bytes(origins_, rows_.size())));
  write_extent(memory, sizeof(ExtentHead), origins_, rows_);
}

void Writer::write_extent(Bytes memory, size_t records_end, std::span<const Origin> origins,
                          std::span<const Row> rows) {
  const std::string manifest = encode_manifest(origins, rows);
  const size_t end = records_end + manifest.size() + kTagBytes;
  const size_t length = round_up(end + sizeof(uint32_t), kAlignment);
  check(length <= memory.size() && length_ + length <= std::min<uint64_t>(size_, UINT32_MAX));
  const Bytes extent = memory.first(length);
  const ExtentHead head{.length = static_cast<uint32_t>(length),
                        .manifest_offset = static_cast<uint32_t>(records_end),
                        .manifest_length = static_cast<uint32_t>(end - records_end)};
  std::memcpy(extent.data(), &head, sizeof head);
  manifests_->seal(length_ + records_end, std::as_bytes(std::span(manifest)),
                   extent.first(sizeof head), extent.subspan(records_end, head.manifest_length));
  std::ranges::fill(extent.subspan(end), std::byte{0});
  const auto offset = static_cast<uint32_t>(length_);
  std::memcpy(&extent[length - sizeof offset], &offset, sizeof offset);
  sink_(extent, length_);
  length_ += length;
  for (Scratch* scratch : {&extent_, &gathered_, &compressed_}) scratch->trim();
}

}  // namespace ctxmem::flash
