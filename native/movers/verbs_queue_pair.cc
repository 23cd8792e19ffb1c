#include <arpa/inet.h>
#include <unistd.h>

#include <algorithm>

#include "movers/verbs_library.h"

namespace ctxmem::rdma {
namespace {

constexpr int kMaxDepth = 256;
constexpr int kMaxScatters = 16;
constexpr int kMaxReads = 16;
constexpr uint32_t kPsnMask = 0xffffff;
constexpr uint16_t kPartitionMask = 0x7fff;  // The top bit of a key tells only the membership.
// With the default ACK timeout, a dead peer fails a request in about half a second. (Soft-RoCE
// takes 7 retries to mean for ever.)
constexpr uint8_t kRetries = 6;

// The NIC must not go on writing to memory that is in use again. Destroying fails with EIO once the
// device has been reset or removed, and the kernel has then ended its queue pairs itself. One that
// survives for another reason is stopped by its error state, and leaked. A device that refuses
// that too is taken for dead, since a device's error must not end the engine.
int destroy_or_stop(ibv_qp* queue_pair) {
  if (Library::get().destroy_qp(queue_pair) == 0) return 0;
  auto state = zeroed<ibv_qp_attr>();
  state.qp_state = IBV_QPS_ERR;
  return Library::get().modify_qp(queue_pair, &state, IBV_QP_STATE);
}

// After a reset the completion queue cannot be destroyed, and the library then refuses to destroy
// its channel. The descriptor is closed all the same, or each reset would leak one a connection.
int destroy_or_close(ibv_comp_channel* channel) {
  return Library::get().destroy_comp_channel(channel) == 0 ? 0 : close(channel->fd);
}

class VerbsQueuePair final : public QueuePair {
 public:
  VerbsQueuePair(std::shared_ptr<Domain> domain, Path path, Role role,
                 const wire::FabricOptions& options)
      : domain_(std::move(domain)),
        path_(std::move(path)),
        role_(role),
        options_(options),
        limits_(limits_of(domain_->limits, path_, role)),
        channel_(own(verbs_.create_comp_channel(domain_->context.get()), destroy_or_close,
                     "cannot make a completion channel")),
        // After an error every request completes, signalled or not.
        completions_(own(verbs_.create_cq(domain_->context.get(), static_cast<int>(limits_.depth),
                                          nullptr, channel_.get(), next_vector()),
                         verbs_.destroy_cq, "cannot make a completion queue")),
        queue_pair_(create()) {
    auto state = zeroed<ibv_qp_attr>();
    state.qp_state = IBV_QPS_INIT;
    state.port_num = path_.port;
    state.pkey_index = partition_index();
    if (role == Role::kTarget) {
      state.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    }
    modify(state, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
  }

  wire::RdmaConnect endpoint() const override {
    const int reads = role_ == Role::kTarget ? domain_->limits.max_qp_rd_atom
                                             : domain_->limits.max_qp_init_rd_atom;
    return {path_.fabric,
            path_.gid,
            path_.lid,
            queue_pair_->qp_num,
            first_psn_,
            path_.mtu,
            static_cast<uint8_t>(std::min(reads, kMaxReads)),
            path_.max_message};
  }

  void connect(const wire::RdmaConnect& peer) override {
    const uint16_t mtu = common_mtu(path_.mtu, peer.mtu);
    const uint8_t reads = std::min(endpoint().max_reads, peer.max_reads);
    if (mtu == 0 || reads == 0 || peer.max_message < mtu) fail("the peer's limits", EINVAL);
    limits_.message = std::min(limits_.message, peer.max_message);

    auto state = zeroed<ibv_qp_attr>();
    state.qp_state = IBV_QPS_RTR;
    state.path_mtu = static_cast<ibv_mtu>(std::countr_zero(mtu) - 7);
    state.dest_qp_num = peer.queue_pair;
    state.rq_psn = peer.first_psn & kPsnMask;
    state.max_dest_rd_atomic = role_ == Role::kTarget ? reads : 1;
    state.min_rnr_timer = 12;
    state.ah_attr.port_num = path_.port;
    state.ah_attr.dlid = peer.lid;
    state.ah_attr.sl = options_.service_level;
    if (path_.fabric != wire::Fabric::kInfiniBand || path_.needs_grh || peer.lid == 0) {
      state.ah_attr.is_global = 1;
      state.ah_attr.grh.dgid = std::bit_cast<ibv_gid>(peer.gid);
      state.ah_attr.grh.sgid_index = static_cast<uint8_t>(path_.gid_index);
      state.ah_attr.grh.hop_limit = 64;
      state.ah_attr.grh.traffic_class = options_.traffic_class;
    }
    modify(state, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                      IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);

    state.qp_state = IBV_QPS_RTS;
    state.timeout = options_.ack_timeout;
    state.retry_cnt = state.rnr_retry = kRetries;
    state.sq_psn = first_psn_;
    state.max_rd_atomic = role_ == Role::kInitiator ? reads : 1;
    modify(state, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                      IBV_QP_MAX_QP_RD_ATOMIC);
  }

  Limits limits() const override { return limits_; }

  void post(std::span<const Request> chain, std::span<const Scatter> scatters) override {
    const size_t base = chain.front().first;
    std::vector<ibv_sge> locals;
    for (const Scatter& local :
         scatters.subspan(base, chain.back().first + chain.back().count - base)) {
      locals.push_back({address_of(local.data), local.length, local.lkey});
    }
    std::vector<ibv_send_wr> work(chain.size());
    for (size_t i = 0; i < chain.size(); ++i) {
      work[i].next = i + 1 < chain.size() ? &work[i + 1] : nullptr;
      work[i].sg_list = &locals[chain[i].first - base];
      work[i].num_sge = static_cast<int>(chain[i].count);
      work[i].opcode = chain[i].write ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ;
      work[i].wr.rdma.remote_addr = chain[i].address;
      work[i].wr.rdma.rkey = chain[i].rkey;
    }
    // Requests complete in order, so the last one's completion covers the whole chain.
    work.back().send_flags = IBV_SEND_SIGNALED;
    ibv_send_wr* rejected = nullptr;
    if (const int error = ibv_post_send(queue_pair_.get(), work.data(), &rejected)) {
      fail("cannot post", error);
    }
  }

  void await(const Socket& peer) override {
    const auto stop_polling = Steady::now() + std::chrono::microseconds(50);
    while (!poll_completion()) {
      if (Steady::now() < stop_polling) continue;
      if (const int error = ibv_req_notify_cq(completions_.get(), 0)) fail("cannot wait", error);
      if (poll_completion()) return;  // it came before the request for an event
      peer.wait_beside(channel_->fd);
      ibv_cq* signalled = nullptr;
      void* context = nullptr;
      if (verbs_.get_cq_event(channel_.get(), &signalled, &context) == 0) {
        verbs_.ack_cq_events(signalled, 1);
      }
    }
  }

 private:
  static Limits limits_of(const ibv_device_attr& device, const Path& path, Role role) {
    if (role == Role::kTarget) return {1, 1, path.max_message};
    const int for_reads = device.max_sge_rd > 0 ? device.max_sge_rd : device.max_sge;
    return {static_cast<size_t>(std::min({kMaxDepth, device.max_qp_wr, device.max_cqe})),
            static_cast<size_t>(std::min({kMaxScatters, device.max_sge, for_reads})),
            path.max_message};
  }

  // Spreads the interrupts of the queues over the cores.
  int next_vector() const {
    const auto vectors = static_cast<unsigned>(std::max(1, domain_->context->num_comp_vectors));
    return static_cast<int>(domain_->queues_made++ % vectors);
  }

  uint16_t partition_index() const {
    if (options_.partition_key == 0) return 0;
    for (uint16_t index = 0; index < domain_->limits.max_pkeys; ++index) {
      __be16 key = 0;
      if (verbs_.query_pkey(domain_->context.get(), path_.port, index, &key) != 0) break;
      if (((ntohs(key) ^ options_.partition_key) & kPartitionMask) == 0) return index;
    }
    fail(path_.describe() + " is not in the partition of partition_key", ENOENT);
  }

  Owned<ibv_qp> create() const {
    auto shape = zeroed<ibv_qp_init_attr>();
    shape.qp_type = IBV_QPT_RC;
    shape.send_cq = shape.recv_cq = completions_.get();
    shape.cap.max_send_wr = static_cast<uint32_t>(limits_.depth);
    shape.cap.max_send_sge = static_cast<uint32_t>(limits_.scatters);
    shape.cap.max_recv_wr = shape.cap.max_recv_sge = 1;
    return own(verbs_.create_qp(domain_->pd.get(), &shape), destroy_or_stop,
               "cannot make a queue pair");
  }

  void modify(ibv_qp_attr state, int fields) {
    if (const int error = verbs_.modify_qp(queue_pair_.get(), &state, IBV_QP_STATE | fields)) {
      fail("cannot connect over " + path_.describe(), error);
    }
  }

  bool poll_completion() {
    ibv_wc completion{};
    const int count = ibv_poll_cq(completions_.get(), 1, &completion);
    if (count < 0) fail("cannot poll", EIO);
    if (count > 0 && completion.status != IBV_WC_SUCCESS) {
      throw Refusal(Refusal::kTransport, "RDMA over " + path_.describe() + ": " +
                                             verbs_.wc_status_str(completion.status));
    }
    return count > 0;
  }

  const Library& verbs_ = Library::get();
  std::shared_ptr<Domain> domain_;
  Path path_;
  Role role_;
  wire::FabricOptions options_;
  Limits limits_;
  // The first packet number is random, since anyone who can guess it can forge packets.
  uint32_t first_psn_ = static_cast<uint32_t>(random_u64()) & kPsnMask;
  Owned<ibv_comp_channel> channel_;
  Owned<ibv_cq> completions_;
  Owned<ibv_qp> queue_pair_;
};

}  // namespace

std::unique_ptr<QueuePair> make_queue_pair(std::shared_ptr<Domain> domain, const Path& path,
                                           Role role, const wire::FabricOptions& options) {
  return std::make_unique<VerbsQueuePair>(std::move(domain), path, role, options);
}

}  // namespace ctxmem::rdma
