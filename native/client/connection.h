#pragma once

#include "base/journal.h"
#include "base/ranges.h"
#include "client/layout.h"
#include "client/mapped_arena.h"
#include "client/plan.h"

namespace ctxmem {

enum class Transport : uint8_t { kAuto, kShm, kRdma, kTcp };

// The log and the counters that all connections of a client share.
struct ClientStats {
  Journal journal;
  std::atomic<uint64_t> staged_bytes = 0;
  std::atomic<uint64_t> mapped_bytes = 0;
};

inline void expect_of_node(bool condition) {
  if (!condition) throw Broken("the node's reply does not fit the request");
}

// One connection to a node, with one request at a time. Every call may throw Broken; the connection
// is then spent, and the node can no longer write to the caller's memory through it.
class Connection {
 public:
  struct Credentials {
    std::string token;
    const TlsContext* tls = nullptr;
    std::string host;  // that the node's certificate must name
  };

  // Connects and greets. A Unix address makes a shm connection, and any other a TCP connection.
  // Throws NodeFull if the node has no room for it.
  Connection(const Address& address, const Credentials& credentials, const Timeouts& timeouts,
             ClientStats& stats, wire::Purpose purpose);

  void switch_to_rdma(std::shared_ptr<rdma::Device> device, const rdma::Path& path);
  // Lets gets copy from the node's arena, if the node offers it. The first such get maps it.
  void use_arena(std::shared_ptr<ArenaSlot> slot);
  // Tests the transport by having the node write to our memory once.
  void prove_path();

  // For a connection that is between requests. Throws what the node said, if it has hung up.
  void check_open();
  // Starts a request. If the node has hung up, it throws as check_open() does.
  void send(ConstBytes frame, int descriptor = -1);

  template <typename Reply, typename Request>
  Reply ask(const Request& request) {
    send(wire::encode(request));
    socket_.spin_for_input(Socket::kForReply);
    return wire::receive<Reply>(socket_);
  }

  // Block i of the request is block first + i of the layout.
  wire::Blocks get(wire::Get request, const Layout& layout, size_t first);
  // Whether the node expects to evict the last get's blocks before their next span is asked for.
  bool crowded() const { return crowded_; }
  wire::PutState reserve(const wire::Put& put);
  // Sends the blocks that `reserved` marks as wanted, if any.
  wire::PutState fill(const wire::PutState& reserved, std::span<const uint32_t> sizes,
                      const Layout& layout, size_t first);

  // Whether the node itself can reach that address.
  bool reaches(uintptr_t address);
  // Lets the node unmap regions that are gone.
  void drop_dead_regions();

  // How long the node may wait before it answers, so that the answer is in time.
  uint32_t timeout_ms() const;
  bool spare() const { return spare_; }
  Transport transport() const { return transport_; }
  const wire::Welcome& welcome() const { return welcome_; }
  Socket& socket() { return socket_; }

 private:
  std::optional<wire::Segment> expose(const std::shared_ptr<Region>& region);
  Plan new_plan(bool whole_pages);
  wire::Segment staging(size_t size);
  void stage(Plan& plan, const Layout& layout);
  bool goes_by_lease(const Layout& layout, size_t first);
  void map_arena();
  wire::Blocks get_by_lease(wire::Get request, const Layout& layout, size_t first);
  wire::Blocks get_by_plan(wire::Get request, const Layout& layout, size_t first);
  // A large window of memory that the node cannot reach passes through the staging buffer in parts.
  bool goes_in_parts(const Layout& layout, size_t first, size_t bytes);
  wire::Segment part_of_staging(size_t size);
  void receive_in_parts(RangeCursor targets);
  wire::Segment send_in_parts(RangeCursor sources);
  template <typename Reply>
  Reply receive_blocks(size_t asked, wire::Span span);

  Socket socket_;
  ClientStats& stats_;
  Transport transport_;
  bool spare_;
  bool crowded_ = false;
  wire::Welcome welcome_;
  std::map<uint32_t, std::weak_ptr<Region>> shared_;
  std::shared_ptr<Region> staging_;
  std::shared_ptr<ArenaSlot> arena_slot_;  // null if the arena is not offered, or cannot be mapped
  std::shared_ptr<const MappedArena> arena_;
  std::shared_ptr<rdma::Device> device_;
  std::unique_ptr<rdma::QueuePair> queue_pair_;
};

}  // namespace ctxmem
