#pragma once

#include "client/connection.h"
#include "client/gpu_copier.h"

namespace ctxmem {

// Which NICs have been shown to reach one GPU's memory. Registering it succeeds even where the
// IOMMU or a PCI bridge then blocks the NIC's writes. Thread-safe.
class GpuDirect {
 public:
  // Nothing if the NIC is due for a probe.
  std::optional<bool> works(const std::shared_ptr<rdma::Device>& nic);
  void note(const std::shared_ptr<rdma::Device>& nic, bool works);

 private:
  struct Verdict {
    bool works = false;
    Steady::time_point until = {};
  };

  Mutex mutex_;
  std::map<std::weak_ptr<rdma::Device>, Verdict, std::owner_less<>> verdicts_ GUARDED_BY(mutex_);
};

// Moves one thread's windows between a node and a GPU's pages, by the best path that the connection
// allows. Each call has the contract of the Connection's call of that name, and may throw GpuError.
class GpuWorker {
 public:
  enum class Path : uint8_t {
    kStaged,  // through a pinned slot
    kMapped,  // Gets read the node's arena. Puts are staged.
    kDirect,  // GPUDirect RDMA, for the pages that are registered
  };

  // `probe_word` is 8 registered bytes on the GPU that only this worker uses.
  GpuWorker(std::unique_ptr<GpuDriver> driver, std::shared_ptr<GpuDirect> direct,
            uintptr_t probe_word)
      : driver_(std::move(driver)), direct_(std::move(direct)), probe_word_(probe_word) {}

  // It may send a request, so the connection must be between requests.
  Path path(Connection& connection);
  // How many blocks of that size to get at once, where a host's memory would take `usual`.
  size_t window(Connection& connection, size_t block_bytes, size_t usual);

  wire::Blocks get(Connection& connection, wire::Get request, const Layout& layout, size_t first);
  // It uses GPUDirect only once path() has probed the connection's NIC.
  wire::PutState fill(Connection& connection, const wire::PutState& reserved,
                      std::span<const uint32_t> sizes, const Layout& layout, size_t first);
  // Copies blocks to the slot, and returns where they lie until the next call.
  Layout gather(const Layout& layout, size_t first, std::span<const uint32_t> sizes);

 private:
  bool probe(Connection& connection);
  bool goes_direct(Connection& connection, const Layout& layout, size_t first,
                   std::span<const uint32_t> sizes);
  auto by_gpudirect(Connection& connection, const auto& transfer);
  auto through_slot(size_t size, const auto& transfer);
  const std::shared_ptr<Region>& slot(size_t size);
  wire::Blocks fetch(Connection& connection, const wire::Get& request,
                     const Connection::Consume& collect);
  wire::Blocks get_decoded_by_cpu(Connection& connection, wire::Get request, const Layout& layout,
                                  size_t first);
  std::vector<Bytes> readable(std::vector<Bytes> pieces, bool contiguous);
  void await_caller();
  void run();

  const std::unique_ptr<GpuDriver> driver_;
  const std::shared_ptr<GpuDirect> direct_;
  const uintptr_t probe_word_;
  GpuCopier copier_{*driver_};
  std::optional<PinnedRegion> slot_;
  // These three are about the get that is under way.
  ConstBytes pinned_;  // where the GPU can read the payload
  size_t slot_used_ = 0;
  std::vector<size_t> malformed_;
};

}  // namespace ctxmem
