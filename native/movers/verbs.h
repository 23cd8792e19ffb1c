// The little that ctxmem needs of libibverbs. The library is loaded on first use, so a host
// without it still has TCP and shared memory. Failures throw Refusal(kTransport).
#pragma once

#include <memory>

#include "movers/rdma_paths.h"

namespace ctxmem::rdma {

// Memory that a device may use for as long as this lives.
struct Registration {
  Bytes bytes;
  uint32_t lkey = 0;
  uint32_t rkey = 0;
  std::shared_ptr<void> owner;
};

struct Scatter {
  std::byte* data;
  uint32_t length;
  uint32_t lkey;
};

// One RDMA READ or WRITE: a contiguous remote range, and `count` local ranges from `first` on.
struct Request {
  bool write;
  uint32_t rkey;
  uint64_t address;
  size_t first;
  size_t count;
};

// A reliable connection. Once it is destroyed, none of its requests touches memory.
class QueuePair {
 public:
  struct Limits {
    size_t depth;     // requests in flight
    size_t scatters;  // local ranges a request
    uint32_t message;
  };

  QueuePair() = default;
  QueuePair(const QueuePair&) = delete;
  QueuePair& operator=(const QueuePair&) = delete;
  virtual ~QueuePair() = default;

  virtual wire::RdmaConnect endpoint() const = 0;
  virtual void connect(const wire::RdmaConnect& peer) = 0;
  virtual Limits limits() const = 0;
  // Posts a chain with one doorbell.
  virtual void post(std::span<const Request> chain, std::span<const Scatter> scatters) = 0;
  // Waits for the oldest chain. A dead peer raises no event, so its socket is watched too.
  virtual void await(const Socket& peer) = 0;
};

// Who may reach into whose memory: only the node initiates, and only the client is a target.
enum class Role : uint8_t { kInitiator, kTarget };

// With relaxed ordering, PCIe may reorder a NIC's writes to the memory, and let a read pass them.
enum class Ordering : uint8_t { kStrict, kRelaxed };

inline Ordering ordering_of(const wire::FabricOptions& options) {
  return options.relaxed_ordering ? Ordering::kRelaxed : Ordering::kStrict;
}

// An open device with its protection domain. Thread-safe.
class Device {
 public:
  // The devices that have reliable connections.
  static std::vector<std::string> names();
  static std::shared_ptr<Device> open(const std::string& name);

  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  // Every GID of every port, read afresh. Nothing once the device has been reset or removed; it
  // must then be opened again.
  virtual std::optional<std::vector<Path>> paths() = 0;
  virtual uint64_t max_region() const = 0;
  virtual Registration register_memory(Bytes bytes, Role role, Ordering ordering) = 0;
  // Registers a dma-buf as a target. `bytes` lie at `offset` in it, and keep their addresses.
  virtual Registration register_dma_buf(Bytes bytes, int file, uint64_t offset,
                                        Ordering ordering) = 0;
  virtual std::unique_ptr<QueuePair> create_queue_pair(const Path& path, Role role,
                                                       const wire::FabricOptions& options) = 0;
};

}  // namespace ctxmem::rdma
