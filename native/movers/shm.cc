#include "movers/shm.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "base/copy.h"

namespace ctxmem {

std::shared_ptr<const Mapping> SharedFiles::map(const Fd& file, const std::string& tenant) {
  // Touching a page that its owner has cut off, or one that hugetlbfs cannot back, is a SIGBUS.
  const int seals = fcntl(file.get(), F_GET_SEALS);
  struct statfs kind{};
  struct stat facts{};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstatfs(file.get(), &kind) != 0 ||
      kind.f_type != TMPFS_MAGIC || fstat(file.get(), &facts) != 0) {
    throw Refusal(Refusal::kTransport, "shared memory must be a memfd sealed against shrinking");
  }
  const auto size = static_cast<size_t>(facts.st_size);
  if (size == 0 || size > wire::kMaxRegionBytes) {
    throw Refusal(Refusal::kLimit, "a shared region must hold between 1 byte and 1 GiB");
  }

  std::shared_ptr<const Mapping> mapping;
  {
    const MutexLock lock(mutex_);
    const std::pair identity(facts.st_dev, facts.st_ino);
    Mapped& mapped = by_tenant_[tenant];
    std::erase_if(mapped, [](const auto& entry) { return entry.second.expired(); });
    if (auto known = mapped[identity].lock()) return known;
    if (mapped.size() > kMaxMappings / tenants_) {
      throw Refusal(Refusal::kLimit, "the tenant has as many shared regions as it may");
    }
    mapping = std::make_shared<const Mapping>(Mapping::reserve(size));
    map_file(mapping->bytes(), file.get(), 0, MAP_SHARED);
    mapped[identity] = mapping;
  }
  // Populating a file with holes would charge the node for the client's memory.
  if (static_cast<size_t>(facts.st_blocks) * 512 >= size) populate(mapping->bytes());
  return mapping;
}

void ShmMover::share(const wire::Share& share, const Fd& file) {
  if (regions_.size() >= wire::kMaxRegions) {
    throw Refusal(Refusal::kLimit, "more than 4,096 shared regions on one connection");
  }
  regions_[share.handle] = {files_.map(file, tenant_), share.staging};
}

void ShmMover::copy(std::span<const Move> moves, bool to_client) const {
  struct Step {
    std::byte* to;
    const std::byte* from;
    bool cached;
  };
  std::vector<Step> steps;
  steps.reserve(moves.size());
  size_t total = 0;
  for (const Move& move : moves) {
    const auto found = regions_.find(move.handle);
    if (found == regions_.end() || move.address > found->second.mapping->size() ||
        move.local.size() > found->second.mapping->size() - move.address) {
      throw Refusal(Refusal::kMalformed, "a range lies outside the shared regions");
    }
    std::byte* remote = found->second.mapping->data() + move.address;
    steps.push_back(to_client ? Step{remote, move.local.data(), found->second.staging}
                              : Step{move.local.data(), remote, false});
    total += move.local.size();
  }

  Copier copier;
  for (size_t i = 0; i < steps.size(); ++i) {
    copier.copy(steps[i].to, steps[i].from, moves[i].local.size(),
                total >= Copier::kStreamingBatch && !steps[i].cached,
                i + 1 < steps.size() ? steps[i + 1].from : nullptr);
  }
}

void ShmMover::probe(const wire::RemoteRange& target, uint64_t value) {
  const Move move{std::as_writable_bytes(std::span(&value, 1)), target.handle, target.address};
  push({&move, 1}, {});
}

}  // namespace ctxmem
