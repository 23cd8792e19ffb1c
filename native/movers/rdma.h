// The node's end of the RDMA transport. This comment specifies the client's side of it in protocol
// version 1, and wire/rdma_messages.h has the fields of RDMA_CONNECT.
//
// Each connection has one reliable (RC) queue pair. The node starts every transfer, with WRITEs for
// a GET and READs for a FILL. The client posts no work requests, not even receives, and gets no
// completions, so the smallest queues will do. The RDMA connection manager is not used.
//
// The client chooses its own device, active port and GID index. A RoCE port has several GIDs, and
// index 0 is usually link-local, so take a RoCE v2 GID whose IP address can reach the node.
// RDMA_CONNECT moves nothing over the fabric. Only a PROBE or the first transfer shows that the
// choice works.
//
// 1. Make an RC queue pair, and move it to INIT on that port, with IBV_ACCESS_REMOTE_READ |
//    IBV_ACCESS_REMOTE_WRITE. pkey_index is that of WELCOME's partition_key, or 0 if that is 0.
// 2. Send RDMA_CONNECT, once for each connection, if the WELCOME has `rdma`. The node takes the
//    port with `wanted_gid`, or else its nearest port whose GID has the same fabric, IP family and
//    scope (link-local or not). It connects, and answers with its own end.
// 3. Move to RTR. Take dest_qp_num, rq_psn and dlid from the node's queue_pair, first_psn and lid.
//    Set path_mtu to the lower mtu as an ibv_mtu, max_dest_rd_atomic to the lower max_reads, and
//    min_rnr_timer to 12. sl is WELCOME's service_level. On RoCE, if the node's LID is 0, or if the
//    port has IBV_QPF_GRH_REQUIRED, set is_global, with the node's gid as dgid, the index of the
//    GID that was sent as sgid_index, WELCOME's traffic_class, and a hop_limit of 64.
// 4. Move to RTS, with the client's own first_psn as sq_psn, WELCOME's ack_timeout as timeout, a
//    retry_cnt and an rnr_retry of 6, and a max_rd_atomic of 1. No frame announces this step. The
//    client just names none of its memory before it.
// 5. Register buffers in the queue pair's protection domain, with IBV_ACCESS_LOCAL_WRITE |
//    IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE.
//
// The targets of GET and PROBE need remote read access too. After its WRITEs, the node READs one
// byte of the last, which proves that they are in memory before it answers on the socket. That
// holds only for strictly ordered memory. A client that registers with IBV_ACCESS_RELAXED_ORDERING
// therefore names in GET's `flush` a byte that has a strict registration with the same device, and
// the node reads that byte instead.
//
// Ranges that are neighbours in the client's memory share a work request, up to the device's
// limits. Up to 128 work requests, including that READ, go out with one doorbell.
//
// A wrong rkey, or a range outside its region, fails the queue pair. The node then sends the error
// TRANSPORT and closes the connection. A FILL that fails in this way stores nothing, and after a
// GET the whole target is undefined. A new connection needs a new queue pair.
#pragma once

#include <atomic>

#include "movers/mover.h"
#include "movers/verbs.h"

namespace ctxmem::rdma {

struct Counters {
  std::atomic<uint64_t> requests = 0;
  std::atomic<uint64_t> doorbells = 0;
  std::atomic<uint64_t> bytes = 0;
};

// A device with the whole arena registered, in address order and for local access only.
struct Nic {
  std::shared_ptr<Device> device;
  std::vector<Registration> arena;
};

// Moves straight between the arena and the client's registered memory.
class RdmaMover final : public Mover {
 public:
  // `peer` and `counters` must outlive the mover.
  RdmaMover(std::shared_ptr<const Nic> nic, std::unique_ptr<QueuePair> queue_pair,
            const Socket& peer, Counters& counters);

  void push(std::span<const Move> moves, const wire::RemoteRange& flush) override {
    run(plan(moves, true), flush);
  }
  void pull(std::span<const Move> moves) override { run(plan(moves, false)); }
  void probe(const wire::RemoteRange& target, uint64_t value) override;

 private:
  struct Plan {
    std::vector<Request> requests;
    std::vector<Scatter> scatters;
    uint64_t bytes = 0;
  };

  Plan plan(std::span<const Move> moves, bool write) const;
  void run(Plan plan, const wire::RemoteRange& flush = {});

  const std::shared_ptr<const Nic> nic_;
  const Socket& peer_;
  Counters& counters_;
  Mapping scratch_ = Mapping::prefaulted(page_size());
  Registration scratch_registration_;
  std::unique_ptr<QueuePair> queue_pair_;  // It is declared last, so that it is destroyed first.
};

}  // namespace ctxmem::rdma
