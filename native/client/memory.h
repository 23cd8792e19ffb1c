// The client memory that a node can reach without a copy, for the whole process.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>

#include "base/mutex.h"
#include "movers/verbs.h"

namespace ctxmem {

// GPU memory as the driver exports it to a NIC.
struct DmaBuf {
  Fd file;
  uintptr_t address;  // of its first byte
};

// How a NIC reaches some memory, from worst to best. With several NICs, the worst counts.
enum class Reach : uint8_t { kNone, kUnasked, kByAddress, kByDmaBuf };

// A range of at most 1 GiB that is shared with a node, or registered with a NIC, as a whole.
class Region {
 public:
  // A sealed memfd, mapped at `where`.
  static std::shared_ptr<Region> shared_at(Bytes where);
  // A sealed memfd with a mapping of its own.
  static std::shared_ptr<Region> shared(size_t size);
  // The caller's own memory, which only a NIC can reach.
  explicit Region(Bytes bytes, std::shared_ptr<const DmaBuf> dma_buf = nullptr);

  uint32_t number() const { return number_; }
  Bytes bytes() const { return bytes_; }
  const Fd& file() const { return file_; }
  struct Keys {
    uint32_t data;
    uint32_t flush;  // covers at least the first byte, and is strictly ordered
  };
  // Registers the region on first use. Returns nothing if the device refuses.
  std::optional<Keys> rkeys(const std::shared_ptr<rdma::Device>& device, rdma::Ordering ordering,
                            std::string& refusal);
  // Ends the registrations with devices that have failed, which they would keep open.
  void forget_closed_devices();
  Reach reach();

  static uint64_t registrations() { return registrations_; }

 private:
  struct Registered {
    std::weak_ptr<rdma::Device> device;
    rdma::Ordering ordering;
    // The whole region first. If that is relaxed, a strict one of the first page follows.
    std::vector<rdma::Registration> registrations = {};
    Reach reach = Reach::kNone;
  };
  rdma::Registration register_on(rdma::Device& device, Bytes bytes, rdma::Ordering ordering,
                                 Reach& reach) const;
  void forget_closed_devices_locked() REQUIRES(mutex_);

  static inline std::atomic<uint64_t> registrations_ = 0;

  uint32_t number_;
  Bytes bytes_;
  std::shared_ptr<const DmaBuf> dma_buf_;
  Fd file_;
  Mapping mapping_;
  Mutex mutex_;
  std::vector<Registered> registered_ GUARDED_BY(mutex_);
};

// A range of addresses, and what backs it.
struct Backing {
  uintptr_t begin = 0;
  uintptr_t end = 0;
  std::shared_ptr<Region> region;  // null: memory that must be staged
  uint64_t offset = 0;             // of `begin` in the region
  uint64_t owner = 0;              // the Memory that it is part of; 0 for a gap
};

// Says what backs each address of this process. Thread-safe. A forked child starts with an empty
// map, and sees the memory that was shared as copy-on-write.
class AddressMap {
 public:
  static AddressMap& instance();

  // The backing that holds `address`, or the gap that does.
  Backing find(uintptr_t address);
  // The regions that back any of that range.
  std::vector<std::shared_ptr<Region>> regions_in(uintptr_t begin, uintptr_t end);

  // Takes these whole pages, with their contents, away from a node that may still write to them.
  // Returns false if the system has not allowed that.
  bool revoke(std::span<const Bytes> ranges) noexcept;

 private:
  friend class Memory;
  AddressMap();
  // The handlers of fork() pass the lock from one to the next, which the analysis cannot follow.
  static void before_fork() NO_THREAD_SAFETY_ANALYSIS;
  static void after_fork_in_parent() NO_THREAD_SAFETY_ANALYSIS;
  static void after_fork_in_child() NO_THREAD_SAFETY_ANALYSIS;
  Backing find_locked(uintptr_t address) const REQUIRES(mutex_);
  bool move_to_new_file(std::span<const Bytes> ranges) REQUIRES(mutex_);
  bool make_private(Bytes range) REQUIRES(mutex_);
  bool map_privately(const Backing& backing) REQUIRES(mutex_);
  void replace(uintptr_t begin, uintptr_t end, const std::shared_ptr<Region>& region,
               uint64_t offset) REQUIRES(mutex_);

  Mutex mutex_;
  std::map<uintptr_t, Backing> by_end_ GUARDED_BY(mutex_);
  std::vector<std::weak_ptr<Region>> new_files_ GUARDED_BY(mutex_);
  // At the limit of mappings the kernel refuses even to replace one, so these are given up then.
  std::array<Mapping, 2> spare_ GUARDED_BY(mutex_);
};

// An entry in the AddressMap, for as long as this lives.
class Memory {
 public:
  explicit Memory(size_t size);  // allocates
  explicit Memory(Bytes owned_by_caller, const std::shared_ptr<const DmaBuf>& dma_buf = nullptr);
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();

  Bytes bytes() const { return bytes_; }
  Reach reach() const;

 private:
  uint64_t id_ = random_u64();
  Mapping mapping_;
  Bytes bytes_;
};

}  // namespace ctxmem
