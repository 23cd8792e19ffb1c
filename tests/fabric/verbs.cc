// A libibverbs.so.1 whose NICs are folders, so that tests can cable, cut and reset them at will.
// It moves bytes between processes with process_vm_writev. tests/fabric/hosts.py makes the folders.
//
// FAKE_VERBS names this host's folder of devices. FAKE_FABRIC names a folder that all hosts share,
// with a file for each queue pair and registration, and a log of what was asked for.
#include <arpa/inet.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cstring>
#include <deque>
#include <filesystem>
#include <fstream>
#include <random>
#include <string>
#include <utility>
#include <vector>

#undef ibv_query_port

namespace {

namespace fs = std::filesystem;
using std::to_string;

fs::path fabric() { return getenv("FAKE_FABRIC"); }

std::string setting(const fs::path& nic, const char* name) {
  std::string value;
  std::ifstream(nic / name) >> value;
  return value;
}

void log(const std::string& line) { std::ofstream(fabric() / "log", std::ios::app) << line + "\n"; }

// Writes a file under a new number, and returns the number.
uint32_t publish(const char* kind, const std::string& facts) {
  for (std::random_device random;;) {
    const uint32_t number = random() % 0xfffff0 + 8;
    const int file = open((fabric() / kind / to_string(number)).c_str(), O_WRONLY | O_CREAT | O_EXCL, 0666);
    if (file < 0) continue;
    if (write(file, facts.data(), facts.size()) < 0) abort();
    close(file);
    return number;
  }
}

struct Context : ibv_context {
  ibv_device own_device;
  fs::path nic;
  std::string epoch;  // A reset changes the NIC's.
  bool told_of_reset = false;

  bool dead() const { return setting(nic, "epoch") != epoch; }
  std::string name() const { return nic.filename(); }
};

struct Queue : ibv_cq {
  std::deque<ibv_wc> completions;
};

struct Write {
  uint64_t address;
  std::vector<char> bytes;
};

struct Pair : ibv_qp {
  uint32_t peer = 0;
  std::vector<Write> unplaced;  // Writes to relaxed memory wait for a read of strict memory.
};

Context& own(ibv_context* context) { return *static_cast<Context*>(context); }

bool copy(pid_t process, bool write, void* local, uint64_t remote, size_t size) {
  const iovec here{local, size}, there{reinterpret_cast<void*>(remote), size};
  const auto call = write ? process_vm_writev : process_vm_readv;
  return call(process, &here, 1, &there, 1, 0) == static_cast<ssize_t>(size);
}

ibv_wc_status execute(Pair& pair, const ibv_send_wr& work) {
  const Context& context = own(pair.context);
  pid_t process = 0;
  fs::path nic;
  std::string epoch;
  std::ifstream(fabric() / "pairs" / to_string(pair.peer)) >> process >> nic >> epoch;
  if (process == 0 || setting(nic, "epoch") != epoch || context.dead() ||
      setting(nic, "state") != "up" || setting(context.nic, "state") != "up" ||
      setting(nic, "network") != setting(context.nic, "network")) {
    return IBV_WC_RETRY_EXC_ERR;
  }
  fs::path registered_on;
  uint64_t start = 0, size = 0, address = work.wr.rdma.remote_addr;
  unsigned access = 0, is_dma_buf = 0;
  std::ifstream(fabric() / "regions" / to_string(work.wr.rdma.rkey)) >> registered_on >> start >>
      size >> access >> is_dma_buf;
  const bool write = work.opcode == IBV_WR_RDMA_WRITE;
  const bool relaxed = (access & IBV_ACCESS_RELAXED_ORDERING) != 0;
  if (registered_on != nic || !(access & (write ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_READ))) {
    return IBV_WC_REM_ACCESS_ERR;
  }
  const std::string peer_dma = is_dma_buf ? setting(nic, "peer_dma") : "";
  if (peer_dma == "fails") return IBV_WC_REM_OP_ERR;
  if (peer_dma == "vanishes") return IBV_WC_SUCCESS;
  if (!write && !relaxed) {
    for (Write& late : std::exchange(pair.unplaced, {})) {
      copy(process, true, late.bytes.data(), late.address, late.bytes.size());
    }
  }
  for (int i = 0; i < work.num_sge; address += work.sg_list[i++].length) {
    char* const local = reinterpret_cast<char*>(work.sg_list[i].addr);
    const size_t length = work.sg_list[i].length;
    if (address < start || address + length > start + size) return IBV_WC_REM_ACCESS_ERR;
    if (write && relaxed) {
      pair.unplaced.push_back({address, {local, local + length}});
    } else if (!copy(process, write, local, address, length)) {
      return IBV_WC_RETRY_EXC_ERR;
    }
  }
  return IBV_WC_SUCCESS;
}

int post_send(ibv_qp* queue_pair, ibv_send_wr* work, ibv_send_wr**) {
  ibv_wc completion{};
  for (; work != nullptr && completion.status == IBV_WC_SUCCESS; work = work->next) {
    completion.status = execute(*static_cast<Pair*>(queue_pair), *work);
  }
  static_cast<Queue*>(queue_pair->send_cq)->completions.push_back(completion);
  return 0;
}

int poll_cq(ibv_cq* queue, int, ibv_wc* out) {
  auto& completions = static_cast<Queue*>(queue)->completions;
  if (completions.empty()) return 0;
  *out = completions.front();
  completions.pop_front();
  return 1;
}

ibv_mr* register_region(ibv_pd* pd, uint64_t address, size_t size, unsigned access, bool is_dma_buf) {
  const Context& context = own(pd->context);
  errno = context.dead() ? EIO : ENOMEM;
  if (context.dead() || setting(context.nic, "registration") == "fails") return nullptr;
  auto* region = new ibv_mr{};
  region->context = pd->context;
  region->lkey = region->rkey =
      publish("regions", context.nic.string() + " " + to_string(address) + " " + to_string(size) +
                             " " + to_string(access) + " " + to_string(is_dma_buf));
  log(context.name() + " register size=" + to_string(size) +
      " relaxed=" + to_string((access & IBV_ACCESS_RELAXED_ORDERING) != 0));
  return region;
}

}  // namespace

extern "C" {

ibv_device** ibv_get_device_list(int* count) {
  std::vector<fs::path> nics(fs::directory_iterator(getenv("FAKE_VERBS")), {});
  auto** list = new ibv_device*[nics.size() + 1]{};
  for (*count = 0; const fs::path& nic : nics) {
    ibv_device* device = list[(*count)++] = new ibv_device{};
    device->transport_type = IBV_TRANSPORT_IB;
    strcpy(device->name, nic.filename().c_str());
    strcpy(device->ibdev_path, nic.c_str());
  }
  return list;
}

void ibv_free_device_list(ibv_device** list) {
  for (ibv_device** device = list; *device != nullptr; ++device) delete *device;
  delete[] list;
}

ibv_context* ibv_open_device(ibv_device* device) {
  prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
  auto* context = new Context{{}, *device, device->ibdev_path, setting(device->ibdev_path, "epoch")};
  context->device = &context->own_device;
  context->async_fd = -1;
  context->num_comp_vectors = 4;
  context->ops.post_send = post_send;
  context->ops.poll_cq = poll_cq;
  log(context->name() + " open");
  return context;
}

int ibv_close_device(ibv_context* context) {
  log(own(context).name() + " close");
  delete &own(context);
  return 0;
}

int ibv_query_device(ibv_context* context, ibv_device_attr* facts) {
  *facts = {};
  facts->max_mr_size = UINT64_MAX;
  facts->max_qp_wr = facts->max_cqe = 1024;
  facts->max_sge = facts->max_qp_rd_atom = facts->max_qp_init_rd_atom = 16;
  facts->max_pkeys = 3;
  facts->phys_port_cnt = 1;
  return own(context).dead() ? EIO : 0;
}

int ibv_query_port(ibv_context* context, uint8_t, _compat_ibv_port_attr* out) {
  auto* facts = reinterpret_cast<ibv_port_attr*>(out);
  const fs::path& nic = own(context).nic;
  facts->state = setting(nic, "state") == "up" ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
  facts->active_mtu = IBV_MTU_4096;
  facts->max_msg_sz = 1 << 30;
  facts->gid_tbl_len = 1;
  facts->lid = setting(nic, "kind") == "infiniband" ? 7 : 0;
  facts->flags = setting(nic, "grh") == "required" ? IBV_QPF_GRH_REQUIRED : 0;
  return 0;
}

ssize_t _ibv_query_gid_table(ibv_context* context, ibv_gid_entry* table, size_t, uint32_t, size_t) {
  const fs::path& nic = own(context).nic;
  table[0] = {};
  table[0].port_num = 1;
  table[0].gid_type = setting(nic, "kind") == "infiniband" ? IBV_GID_TYPE_IB : IBV_GID_TYPE_ROCE_V2;
  return inet_pton(AF_INET6, setting(nic, "gid").c_str(), table[0].gid.raw) == 1 ? 1 : -EIO;
}

int ibv_query_pkey(ibv_context*, uint8_t, int index, __be16* key) {
  *key = htons(index == 0 ? 0xffff : 0x8000 + index * 0x10);
  return 0;
}

int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  event->event_type = IBV_EVENT_DEVICE_FATAL;
  return own(context).dead() && !std::exchange(own(context).told_of_reset, true) ? 0 : -1;
}

void ibv_ack_async_event(ibv_async_event*) {}
ibv_pd* ibv_alloc_pd(ibv_context* context) { return new ibv_pd{context, 0}; }
int ibv_dealloc_pd(ibv_pd* pd) { return delete pd, 0; }

ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void*, size_t size, uint64_t address, unsigned access) {
  return register_region(pd, address, size, access, false);
}

ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, uint64_t, size_t size, uint64_t address, int, int access) {
  return register_region(pd, address, size, access, true);
}

int ibv_dereg_mr(ibv_mr* region) {
  fs::remove(fabric() / "regions" / to_string(region->rkey));
  return delete region, 0;
}

ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  // Nothing is ever written to it. Its name tells a test which epoch a descriptor is left from.
  const fs::path pipe = own(context).nic / ("channel-" + own(context).epoch);
  mkfifo(pipe.c_str(), 0600);
  return new ibv_comp_channel{context, open(pipe.c_str(), O_RDWR | O_CLOEXEC), 0};
}

// As in rdma-core, a reset leaves the queue in being, and so its channel busy.
int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  if (own(channel->context).dead()) return EBUSY;
  close(channel->fd);
  return delete channel, 0;
}

ibv_cq* ibv_create_cq(ibv_context* context, int, void*, ibv_comp_channel*, int vector) {
  auto* queue = new Queue{};
  queue->context = context;
  log(own(context).name() + " queue vector=" + to_string(vector));
  return queue;
}

int ibv_destroy_cq(ibv_cq* queue) { return delete static_cast<Queue*>(queue), 0; }
int ibv_get_cq_event(ibv_comp_channel*, ibv_cq**, void**) { return -1; }
void ibv_ack_cq_events(ibv_cq*, unsigned) {}

ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* shape) {
  const Context& context = own(pd->context);
  errno = EIO;
  if (context.dead()) return nullptr;
  auto* pair = new Pair{};
  pair->context = pd->context;
  pair->send_cq = shape->send_cq;
  pair->qp_num = publish("pairs", to_string(getpid()) + " " + context.nic.string() + " " + context.epoch);
  return pair;
}

int ibv_modify_qp(ibv_qp* pair, ibv_qp_attr* state, int) {
  const Context& context = own(pair->context);
  if (context.dead()) return EIO;
  if (state->qp_state == IBV_QPS_INIT) {
    log(context.name() + " init partition=" + to_string(state->pkey_index));
  } else if (state->qp_state == IBV_QPS_RTR) {
    static_cast<Pair*>(pair)->peer = state->dest_qp_num;
    log(context.name() + " connect traffic_class=" + to_string(state->ah_attr.grh.traffic_class) +
        " service_level=" + to_string(state->ah_attr.sl) + " grh=" + to_string(state->ah_attr.is_global));
  } else if (state->qp_state == IBV_QPS_RTS) {
    log(context.name() + " ready ack_timeout=" + to_string(state->timeout));
  }
  return 0;
}

int ibv_destroy_qp(ibv_qp* pair) {
  fs::remove(fabric() / "pairs" / to_string(pair->qp_num));
  if (own(pair->context).dead()) return EIO;
  return delete static_cast<Pair*>(pair), 0;
}

const char* ibv_wc_status_str(ibv_wc_status status) {
  return status == IBV_WC_RETRY_EXC_ERR ? "transport retry counter exceeded" : "remote error";
}

ibv_fork_status ibv_is_fork_initialized() { return IBV_FORK_UNNEEDED; }
int ibv_fork_init() { return 0; }

}  // extern "C"
