#pragma once

#include "client/layout.h"
#include "client/memory.h"
#include "codec/packed_block.h"
#include "wire/messages.h"

namespace ctxmem {

// What one thread needs of CUDA, which Python provides. Each call may throw GpuError.
class GpuDriver {
 public:
  // The work of one thread block of a kernel. ctxmem/client/gpu/kernels.py describes the fields.
  struct Row {
    uint64_t source;
    uint64_t target;
    uint64_t shape;
    uint64_t malformed;
  };

  GpuDriver() = default;
  GpuDriver(const GpuDriver&) = delete;
  GpuDriver& operator=(const GpuDriver&) = delete;
  virtual ~GpuDriver() = default;

  // Whether the GPU can decode, and can read host memory that is pinned in several pieces.
  virtual bool has_kernels() = 0;
  virtual void pin(Bytes memory) = 0;
  virtual void unpin(Bytes memory) noexcept = 0;
  // Waits for the work that the caller had queued before the call. False if the call ends first.
  virtual bool await_caller() = 0;
  // The rows are in pinned memory. Nothing is left running when this returns or throws.
  virtual void run(std::span<Row> copies, std::span<Row> units) = 0;
};

class GpuError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Shared memory that both a node and a GPU can reach. It is never remapped, since the GPU would go
// on using the old pages.
class PinnedRegion {
 public:
  PinnedRegion(GpuDriver& driver, size_t size) : driver_(driver), region_(Region::shared(size)) {
    driver_.pin(region_->bytes());
  }
  PinnedRegion(const PinnedRegion&) = delete;
  PinnedRegion& operator=(const PinnedRegion&) = delete;
  ~PinnedRegion() { driver_.unpin(region_->bytes()); }

  const std::shared_ptr<Region>& region() const { return region_; }

 private:
  GpuDriver& driver_;
  std::shared_ptr<Region> region_;
};

// Collects copies between pinned host memory and a GPU's pages, and runs them with one launch of
// each kernel, however many blocks and parts there are. For one thread.
class GpuCopier {
 public:
  explicit GpuCopier(GpuDriver& driver) : driver_(driver) {}

  // The two lists have the same number of bytes.
  void copy(std::span<const Bytes> from, std::span<const Bytes> to);
  // Whether the kernel can decode that span into that layout.
  bool can_decode(const Layout& layout, wire::Span span);
  // `body` is where the GPU can read the excerpt's body. Returns false if the excerpt is malformed;
  // run() reports `block` if a unit of it turns out to be.
  bool decode(size_t block, const packed::Excerpt& excerpt, Bytes body, std::span<const Bytes> to);

  // Whether it holds so many rows that they should be run before more are added.
  bool full() const;
  // Runs all that has been collected, and returns the blocks that were malformed.
  std::vector<size_t> run();
  void clear();

 private:
  GpuDriver& driver_;
  std::vector<GpuDriver::Row> copies_;
  std::vector<GpuDriver::Row> units_;
  std::vector<size_t> block_of_unit_;
  std::optional<PinnedRegion> table_;
};

}  // namespace ctxmem
