#pragma once

#include "base/journal.h"
#include "base/ranges.h"
#include "client/layout.h"
#include "client/mapped_arena.h"
#include "client/plan.h"
#include "client/rdma_links.h"
#include "wire/cluster_messages.h"

namespace ctxmem {

enum class Transport : uint8_t { kAuto, kShm, kRdma, kTcp };

// The log and the counters that all connections of a client share.
struct ClientStats {
  Journal journal;
  std::atomic<uint64_t> staged_bytes = 0;
  std::atomic<uint64_t> mapped_bytes = 0;
  std::atomic<uint64_t> gpu_errors = 0;
  std::atomic<uint64_t> copied_bytes = 0;  // from one node to another
};

inline void expect_of_node(bool condition) {
  if (!condition) throw Broken("the node's reply does not fit the request");
}

// The sizes of the blocks that `reserved` answers, with 0 for those whose bytes are not wanted.
std::vector<uint32_t> wanted_sizes(const wire::PutState& reserved, std::span<const uint32_t> sizes);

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

  void switch_to_rdma(std::shared_ptr<const Link> link, const wire::FabricOptions& options);
  // Lets gets copy from the node's arena, if the node offers it. The first such get maps it.
  void use_arena(std::shared_ptr<ArenaSlot> slot);
  // Tests the transport by having the node write to our memory once.
  void prove_path();
  // Has the node write its boot id to that registered word. False if no NIC reaches it.
  bool probe(uintptr_t word);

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

  // Is given a reply, which it may change, and the bytes of its blocks, end to end. They are valid
  // only until it returns.
  using Consume = std::function<void(wire::Blocks& reply, std::span<const Bytes> payload)>;
  // Null if the node does not offer its arena, or it cannot be mapped.
  const MappedArena* mapped_arena();
  // Leaves the blocks in the mapped arena.
  wire::Blocks lease(wire::Get request, const Consume& consume);
  // Has the node put the blocks in `scratch`, which has scratch_bytes(request). After a failure the
  // node may still use that region, so the caller must not.
  wire::Blocks receive(wire::Get request, const std::shared_ptr<Region>& scratch,
                       const Consume& consume);
  // Leases the blocks if the arena is mapped, and otherwise receives them in scratch().
  wire::Blocks get(const wire::Get& request, const Consume& consume);
  static size_t scratch_bytes(const wire::Get& request);
  // A region of at least that size, which goes with this connection.
  const std::shared_ptr<Region>& scratch(size_t size);

  // Whether the node expects to evict the last get's blocks before their next span is asked for.
  bool crowded() const { return crowded_; }
  wire::PutState reserve(const wire::Put& put);
  // Sends the blocks that `reserved` marks as wanted, if any.
  wire::PutState fill(const wire::PutState& reserved, std::span<const uint32_t> sizes,
                      const Layout& layout, size_t first);

  // The same for blocks that lie in `scratch`, of which receive() says what holds after a failure.
  wire::PutState fill(const wire::PutState& reserved, std::span<const Bytes> blocks,
                      const std::shared_ptr<Region>& scratch);

  // Whether the node itself can reach that address, or all of those ranges.
  bool reaches(uintptr_t address);
  bool reaches(std::span<const Bytes> ranges);
  // Lets the node unmap regions that are gone.
  void drop_dead_regions();

  // How long the node may wait before it answers, so that the answer is in time.
  uint32_t timeout_ms() const;
  Steady::time_point opened() const { return opened_; }
  bool spare() const { return spare_; }
  Transport transport() const { return transport_; }
  const wire::Welcome& welcome() const { return welcome_; }
  // Null unless the transport is RDMA.
  const std::shared_ptr<const Link>& link() const { return link_; }
  ClientStats& stats() { return stats_; }
  Socket& socket() { return socket_; }

 private:
  // If the region's ordering is relaxed, this sets `flush`. Without `flush` it is strict.
  std::optional<wire::RemoteRange> expose(const std::shared_ptr<Region>& region,
                                          wire::RemoteRange* flush = nullptr);
  wire::RemoteRange expose_scratch(const std::shared_ptr<Region>& region);
  Plan new_plan(bool whole_pages, wire::RemoteRange& flush);
  wire::RemoteRange staging(size_t size);
  void stage(Plan& plan, const Layout& layout);
  wire::Blocks get_by_plan(wire::Get request, const Layout& layout, size_t first);
  // A large window of memory that the node cannot reach passes through the staging buffer in parts.
  bool goes_in_parts(const Layout& layout, size_t first, size_t bytes);
  wire::RemoteRange part_of_staging(size_t size);
  void receive_in_parts(RangeCursor targets);
  wire::RemoteRange send_in_parts(RangeCursor sources);
  template <typename Reply>
  Reply receive_blocks(size_t asked, wire::Span span, wire::SpanOf span_of);
  wire::PutState finish_fill(const wire::PutState& reserved, const wire::Fill& fill,
                             std::span<const Bytes> payload);

  Socket socket_;
  ClientStats& stats_;
  Transport transport_;
  bool spare_;
  const Steady::time_point opened_ = Steady::now();
  bool crowded_ = false;
  wire::Welcome welcome_;
  std::map<uint32_t, std::weak_ptr<Region>> shared_;
  std::shared_ptr<Region> staging_;
  std::shared_ptr<ArenaSlot> arena_slot_;  // null if the arena is not offered, or cannot be mapped
  std::shared_ptr<const MappedArena> arena_;
  std::shared_ptr<const Link> link_;
  rdma::Ordering ordering_ = rdma::Ordering::kStrict;
  std::unique_ptr<rdma::QueuePair> queue_pair_;
};

}  // namespace ctxmem
