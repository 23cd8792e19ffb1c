#include "cache/segment_table.h"

#include <cmath>

#include "base/check.h"

namespace ctxmem {

void SegmentTable::set(SegmentId id, uint64_t serial, Tier tier) {
  Segment& segment = segments_[id];
  by_tier_[static_cast<size_t>(segment.tier)].add(segment.totals, -1);
  by_tier_[static_cast<size_t>(tier)].add(segment.totals, 1);
  segment.serial = serial;
  segment.tier = tier;
  set_online(id, true);
}

void SegmentTable::set_online(SegmentId id, bool online) {
  const auto found = segments_.find(id);
  if (found == segments_.end() || found->second.online == online) return;
  found->second.online = online;
  online ? --offline_ : ++offline_;
}

void SegmentTable::seal(SegmentId id, const Sealed& sealed) {
  check(sealed.size > 0);
  Segment& segment = segments_.at(id);
  unseal(id, segment);
  if (volumes_.size() <= sealed.volume) volumes_.resize(sealed.volume + 1);
  segment.sealed = sealed;
  segment.live_bytes = live_bytes_of(segment);
  Volume& volume = volumes_[sealed.volume];
  volume.usage.size += sealed.size;
  volume.usage.live_bytes += segment.live_bytes;
  volume.by_serial.emplace(segment.serial, id);
  enter_bucket(id, segment);
}

void SegmentTable::unseal(SegmentId id, Segment& segment) {
  if (segment.sealed.size == 0) return;
  leave_bucket(segment);
  Volume& volume = volumes_[segment.sealed.volume];
  volume.usage.size -= segment.sealed.size;
  volume.usage.live_bytes -= segment.live_bytes;
  volume.by_serial.erase({segment.serial, id});
  segment.sealed = {};
}

void SegmentTable::remove(SegmentId id) {
  Segment& segment = segments_[id];
  check(segment.totals.blocks == 0);
  unseal(id, segment);
  set_online(id, true);
  segments_.erase(id);
}

void SegmentTable::count(SegmentId id, const ColdTotals& copies, int sign) {
  Segment& segment = segments_.at(id);
  segment.totals.add(copies, sign);
  by_tier_[static_cast<size_t>(segment.tier)].add(copies, sign);
  if (segment.sealed.size == 0) return;
  const uint64_t before = std::exchange(segment.live_bytes, live_bytes_of(segment));
  volumes_[segment.sealed.volume].usage.live_bytes += segment.live_bytes - before;
  if (bucket_of(segment) == segment.bucket) return;
  leave_bucket(segment);
  enter_bucket(id, segment);
}

uint64_t SegmentTable::live_bytes_of(const Segment& segment) {
  const auto counted = static_cast<double>(segment.totals.stored_bytes + segment.totals.overhead);
  return static_cast<uint64_t>(std::ceil(counted * segment.sealed.packing));
}

// The first bucket holds only the segments that are wholly dead.
uint32_t SegmentTable::bucket_of(const Segment& segment) {
  const uint64_t size = segment.sealed.size;
  const uint64_t bucket = (segment.live_bytes * (kBuckets - 1) + size - 1) / size;
  return static_cast<uint32_t>(std::min<uint64_t>(bucket, kBuckets - 1));
}

void SegmentTable::enter_bucket(SegmentId id, Segment& segment) {
  segment.bucket = bucket_of(segment);
  auto& bucket = volumes_[segment.sealed.volume].by_live_share[segment.bucket];
  segment.place = static_cast<uint32_t>(bucket.size());
  bucket.push_back(id);
}

void SegmentTable::leave_bucket(const Segment& segment) {
  auto& bucket = volumes_[segment.sealed.volume].by_live_share[segment.bucket];
  bucket[segment.place] = bucket.back();
  segments_.at(bucket.back()).place = segment.place;
  bucket.pop_back();
}

SegmentTable::Usage SegmentTable::usage(VolumeId volume) const {
  return volume < volumes_.size() ? volumes_[volume].usage : Usage{};
}

std::vector<SegmentTable::Candidate> SegmentTable::emptiest(VolumeId volume, size_t count) const {
  std::vector<Candidate> found;
  if (volume >= volumes_.size()) return found;
  for (const auto& bucket : volumes_[volume].by_live_share) {
    for (const SegmentId id : bucket) {
      if (found.size() == count) return found;
      found.push_back({id, at(id).live_bytes});
    }
  }
  return found;
}

std::vector<SegmentTable::Candidate> SegmentTable::oldest(VolumeId volume, size_t count) const {
  std::vector<Candidate> found;
  if (volume >= volumes_.size()) return found;
  for (const auto& [serial, id] : volumes_[volume].by_serial) {
    if (found.size() == count) break;
    found.push_back({id, at(id).live_bytes});
  }
  return found;
}

}  // namespace ctxmem
