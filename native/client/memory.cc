#include "client/memory.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "base/ranges.h"

namespace ctxmem {
namespace {

std::atomic<uint32_t> next_region_number = 1;

// Each range that moves to a new file splits a mapping in three. The kernel allows a process 65,530
// mappings and often 1,024 descriptors, and most of those must be left to the engine.
constexpr size_t kMaxBackings = 4096;
constexpr size_t kMaxNewFiles = 64;

}  // namespace

Region::Region(Bytes bytes, std::shared_ptr<const DmaBuf> dma_buf)
    : number_(next_region_number++), bytes_(bytes), dma_buf_(std::move(dma_buf)) {}

std::shared_ptr<Region> Region::shared_at(Bytes where) {
  auto region = std::make_shared<Region>(where);
  region->file_ = Fd(memfd_create("ctxmem", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  const int file = region->file_.get();
  if (file < 0 || ftruncate(file, static_cast<off_t>(where.size())) != 0 ||
      fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    throw_errno("cannot make shared memory");
  }
  map_file(where, file, 0, MAP_SHARED);
  // Collapsing into huge pages works even where they are otherwise off for shared memory. It needs
  // one small page of each huge page to exist.
  for (size_t at = 0; at + kHugePageBytes <= where.size(); at += kHugePageBytes)
    where[at] = std::byte{0};
  madvise(where.data(), round_down(where.size(), kHugePageBytes), kCollapseIntoHugePages);
  populate(where);
  return region;
}

std::shared_ptr<Region> Region::shared(size_t size) {
  Mapping mapping = Mapping::reserve(size);
  auto region = shared_at(mapping.bytes());
  region->mapping_ = std::move(mapping);
  return region;
}

std::optional<Region::Keys> Region::rkeys(const std::shared_ptr<rdma::Device>& device,
                                          rdma::Ordering ordering, std::string& refusal) {
  const MutexLock lock(mutex_);
  forget_closed_devices_locked();
  auto known = std::ranges::find_if(registered_, [&](const Registered& candidate) {
    return candidate.device.lock() == device && candidate.ordering == ordering;
  });
  if (known == registered_.end()) {
    known = registered_.insert(known, {device, ordering});
    try {
      Reach reach = Reach::kNone;
      std::vector made{register_on(*device, bytes_, ordering, reach)};
      if (ordering == rdma::Ordering::kRelaxed) {
        const Bytes first_page = bytes_.first(std::min(bytes_.size(), page_size()));
        made.push_back(register_on(*device, first_page, rdma::Ordering::kStrict, reach));
      }
      *known = {device, ordering, std::move(made), reach};
      ++registrations_;
    } catch (const Refusal& error) {
      refusal = error.what();
    }
  }
  if (known->registrations.empty()) return std::nullopt;
  return Keys{known->registrations.front().rkey, known->registrations.back().rkey};
}

rdma::Registration Region::register_on(rdma::Device& device, Bytes bytes, rdma::Ordering ordering,
                                       Reach& reach) const {
  if (dma_buf_) {
    try {
      const uint64_t offset = address_of(bytes.data()) - dma_buf_->address;
      reach = Reach::kByDmaBuf;
      return device.register_dma_buf(bytes, dma_buf_->file.get(), offset, ordering);
    } catch (const Refusal&) {
      reach = Reach::kNone;  // a peer-memory driver may still take the address
    }
  }
  reach = Reach::kByAddress;
  return device.register_memory(bytes, rdma::Role::kTarget, ordering);
}

void Region::forget_closed_devices() {
  const MutexLock lock(mutex_);
  forget_closed_devices_locked();
}

void Region::forget_closed_devices_locked() {
  std::erase_if(registered_, [](const Registered& known) { return known.device.expired(); });
}

Reach Region::reach() {
  const MutexLock lock(mutex_);
  forget_closed_devices_locked();
  if (registered_.empty()) return Reach::kUnasked;
  return std::ranges::min(registered_, {}, &Registered::reach).reach;
}

AddressMap& AddressMap::instance() {
  static auto* const kInstance = new AddressMap;
  return *kInstance;
}

AddressMap::AddressMap() {
  for (Mapping& spare : spare_) spare = Mapping::reserve(page_size());
  pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

void AddressMap::before_fork() { instance().mutex_.lock(); }

void AddressMap::after_fork_in_parent() { instance().mutex_.unlock(); }

// If the pages stayed shared, two forked workers would overwrite each other's blocks.
void AddressMap::after_fork_in_child() {
  AddressMap& map = instance();
  // The entries are leaked, since their RDMA registrations belong to the parent.
  const auto* inherited = new auto(std::exchange(map.by_end_, {}));
  for (const auto& [end, backing] : *inherited) {
    if (backing.region && backing.region->file()) map.map_privately(backing);
  }
  map.mutex_.unlock();
}

Backing AddressMap::find(uintptr_t address) {
  const MutexLock lock(mutex_);
  return find_locked(address);
}

std::vector<std::shared_ptr<Region>> AddressMap::regions_in(uintptr_t begin, uintptr_t end) {
  std::vector<std::shared_ptr<Region>> regions;
  const MutexLock lock(mutex_);
  for (auto at = by_end_.upper_bound(begin); at != by_end_.end() && at->second.begin < end; ++at) {
    if (at->second.region) regions.push_back(at->second.region);
  }
  return regions;
}

Backing AddressMap::find_locked(uintptr_t address) const {
  const auto next = by_end_.upper_bound(address);
  if (next != by_end_.end() && next->second.begin <= address) return next->second;
  return {next == by_end_.begin() ? 0 : std::prev(next)->first,
          next == by_end_.end() ? UINTPTR_MAX : next->second.begin, nullptr};
}

bool AddressMap::revoke(std::span<const Bytes> ranges) noexcept {
  const MutexLock lock(mutex_);
  return ranges.empty() || move_to_new_file(ranges) ||
         std::ranges::all_of(ranges, [this](Bytes range) {
           mutex_.assert_held();
           return make_private(range);
         });
}

// This is tried first, since pages in a new file can be shared with the node again.
bool AddressMap::move_to_new_file(std::span<const Bytes> ranges) {
  std::erase_if(new_files_, [](const auto& file) { return file.expired(); });
  if (by_end_.size() + 2 * ranges.size() > kMaxBackings || new_files_.size() >= kMaxNewFiles) {
    return false;
  }
  try {
    const auto fresh = Region::shared(RangeCursor(ranges).left());
    new_files_.push_back(fresh);
    uint64_t offset = 0;
    for (const Bytes range : ranges) {
      std::memcpy(fresh->bytes().data() + offset, range.data(), range.size());
      map_file(range, fresh->file().get(), offset, MAP_SHARED);
      replace(address_of(range.data()), address_of(range.data()) + range.size(), fresh, offset);
      offset += range.size();
    }
    return true;
  } catch (const std::exception&) {
    return false;  // the process is out of descriptors, mappings or memory
  }
}

// This takes no new mapping or descriptor, but the backings that the range touches are staged from
// now on. Their other pages go on following the file until the caller writes to them, so transfers
// that are under way there finish as usual.
bool AddressMap::make_private(Bytes range) {
  const uintptr_t end = address_of(range.data()) + range.size();
  auto touched = by_end_.upper_bound(address_of(range.data()));
  for (; touched != by_end_.end() && touched->second.begin < end; ++touched) {
    Backing& backing = touched->second;
    if (backing.region && !map_privately(backing)) return false;
    backing.region.reset();
  }
  volatile std::byte* pages = range.data();
  for (size_t at = 0; at < range.size(); at += page_size()) pages[at] = std::byte{pages[at]};
  return true;
}

bool AddressMap::map_privately(const Backing& backing) {
  const auto attempt = [&] {
    return mmap(pointer_at(backing.begin), backing.end - backing.begin, PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, backing.region->file().get(),
                static_cast<off_t>(backing.offset)) != MAP_FAILED;
  };
  if (attempt()) return true;
  spare_ = {};
  return attempt();
}

void AddressMap::replace(uintptr_t begin, uintptr_t end, const std::shared_ptr<Region>& region,
                         uint64_t offset) {
  for (uintptr_t at = begin; at < end;) {
    const Backing old = find_locked(at);
    const uintptr_t stop = std::min(end, old.end);
    if (old.owner != 0) {
      by_end_.erase(old.end);
      if (old.begin < at) by_end_[at] = {old.begin, at, old.region, old.offset, old.owner};
      by_end_[stop] = {at, stop, region, offset + (at - begin), old.owner};
      if (stop < old.end) {
        by_end_[old.end] = {stop, old.end, old.region, old.offset + (stop - old.begin), old.owner};
      }
    }
    at = stop;
  }
}

Memory::Memory(size_t size) : mapping_(Mapping::reserve(size)), bytes_(mapping_.data(), size) {
  std::vector<std::shared_ptr<Region>> regions;
  for (const Bytes piece : rdma::split_region(mapping_.bytes(), wire::kMaxRegionBytes)) {
    regions.push_back(Region::shared_at(piece));
  }
  AddressMap& map = AddressMap::instance();
  const MutexLock lock(map.mutex_);
  for (const auto& region : regions) {
    const uintptr_t begin = address_of(region->bytes().data());
    const uintptr_t end = begin + region->bytes().size();
    map.by_end_[end] = {begin, end, region, 0, id_};
  }
}

Memory::Memory(Bytes owned_by_caller, const std::shared_ptr<const DmaBuf>& dma_buf)
    : bytes_(owned_by_caller) {
  AddressMap& map = AddressMap::instance();
  const MutexLock lock(map.mutex_);
  const uintptr_t end = address_of(bytes_.data()) + bytes_.size();
  for (uintptr_t at = address_of(bytes_.data()); at < end;) {
    const Backing known = map.find_locked(at);
    const uintptr_t stop = std::min({end, known.end, at + wire::kMaxRegionBytes});
    if (known.owner == 0) {
      const Bytes piece(pointer_at(at), stop - at);
      map.by_end_[stop] = {at, stop, std::make_shared<Region>(piece, dma_buf), 0, id_};
    }
    at = stop;
  }
}

Reach Memory::reach() const {
  Reach worst = Reach::kByDmaBuf;
  const uintptr_t end = address_of(bytes_.data()) + bytes_.size();
  for (uintptr_t at = address_of(bytes_.data()); at < end;) {
    const Backing backing = AddressMap::instance().find(at);
    worst = std::min(worst, backing.region ? backing.region->reach() : Reach::kNone);
    at = backing.end;
  }
  return worst;
}

Memory::~Memory() {
  AddressMap& map = AddressMap::instance();
  const MutexLock lock(map.mutex_);
  std::erase_if(map.by_end_, [&](const auto& entry) { return entry.second.owner == id_; });
}

}  // namespace ctxmem
