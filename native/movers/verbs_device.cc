#include <fcntl.h>
#include <sys/resource.h>

#include <fstream>
#include <system_error>

#include "base/shared_library.h"
#include "movers/verbs_library.h"

namespace ctxmem::rdma {
namespace {

Library load_library() try {
  const SharedLibrary library("libibverbs.so.1", "libibverbs1 ibverbs-providers");
  const auto load = [&]<typename Function>(Function*& function, const std::string& name) {
    function = library.find<Function>(name);
  };
  Library verbs{};
  load(verbs.get_device_list, "ibv_get_device_list");
  load(verbs.free_device_list, "ibv_free_device_list");
  load(verbs.open_device, "ibv_open_device");
  load(verbs.close_device, "ibv_close_device");
  load(verbs.query_device, "ibv_query_device");
  load(verbs.query_port, "ibv_query_port");
  load(verbs.query_gid_table, "_ibv_query_gid_table");
  load(verbs.query_pkey, "ibv_query_pkey");
  load(verbs.get_async_event, "ibv_get_async_event");
  load(verbs.ack_async_event, "ibv_ack_async_event");
  load(verbs.alloc_pd, "ibv_alloc_pd");
  load(verbs.dealloc_pd, "ibv_dealloc_pd");
  load(verbs.reg_mr, "ibv_reg_mr_iova2");
  load(verbs.reg_dmabuf_mr, "ibv_reg_dmabuf_mr");
  load(verbs.dereg_mr, "ibv_dereg_mr");
  load(verbs.create_comp_channel, "ibv_create_comp_channel");
  load(verbs.destroy_comp_channel, "ibv_destroy_comp_channel");
  load(verbs.create_cq, "ibv_create_cq");
  load(verbs.destroy_cq, "ibv_destroy_cq");
  load(verbs.get_cq_event, "ibv_get_cq_event");
  load(verbs.ack_cq_events, "ibv_ack_cq_events");
  load(verbs.create_qp, "ibv_create_qp");
  load(verbs.modify_qp, "ibv_modify_qp");
  load(verbs.destroy_qp, "ibv_destroy_qp");
  load(verbs.wc_status_str, "ibv_wc_status_str");

  // Before Linux 5.12, a fork could leave the NIC writing to the child's copy of a page.
  decltype(&ibv_is_fork_initialized) fork_status = nullptr;
  decltype(&ibv_fork_init) fork_init = nullptr;
  load(fork_status, "ibv_is_fork_initialized");
  load(fork_init, "ibv_fork_init");
  if (fork_status() == IBV_FORK_DISABLED) fork_init();
  return verbs;
} catch (const std::runtime_error& error) {
  throw Refusal(Refusal::kTransport, std::string("no verbs library: ") + error.what());
}

class DeviceList {
 public:
  DeviceList() : list_(Library::get().get_device_list(&count_), Library::get().free_device_list) {}
  std::span<ibv_device*> devices() const {
    return {list_.get(), list_ ? static_cast<size_t>(count_) : 0};
  }

 private:
  int count_ = 0;
  std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list_;
};

unsigned access_of(Role role, Ordering ordering) {
  return IBV_ACCESS_LOCAL_WRITE |
         (role == Role::kTarget ? IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE : 0) |
         (ordering == Ordering::kRelaxed ? IBV_ACCESS_RELAXED_ORDERING : 0);
}

wire::Fabric fabric_of(const ibv_gid_entry& entry) {
  if (entry.gid_type == IBV_GID_TYPE_IB) return wire::Fabric::kInfiniBand;
  return entry.gid_type == IBV_GID_TYPE_ROCE_V1 ? wire::Fabric::kRoceV1 : wire::Fabric::kRoceV2;
}

class VerbsDevice final : public Device {
 public:
  explicit VerbsDevice(ibv_device* device)
      : name_(device->name),
        sysfs_(device->ibdev_path),
        location_(Location::of_device(sysfs_ / "device")) {
    const Library& verbs = Library::get();
    auto context = own(verbs.open_device(device), verbs.close_device, "cannot open the device");
    auto pd = own(verbs.alloc_pd(context.get()), verbs.dealloc_pd, "cannot make a domain");
    ibv_device_attr limits{};
    if (const int error = verbs.query_device(context.get(), &limits)) fail("device query", error);
    fcntl(context->async_fd, F_SETFL, O_NONBLOCK);
    domain_.reset(new Domain{std::move(context), std::move(pd), limits});
  }

  std::optional<std::vector<Path>> paths() override {
    const Library& verbs = Library::get();
    ibv_context* const context = domain_->context.get();
    if (has_failed()) return std::nullopt;
    std::vector<ibv_port_attr> ports;
    size_t addresses = 0;
    for (int number = 1; number <= domain_->limits.phys_port_cnt; ++number) {
      ibv_port_attr& port = ports.emplace_back(zeroed<ibv_port_attr>());
      if (verbs.query_port(context, static_cast<uint8_t>(number), &port) != 0) return std::nullopt;
      addresses += port.gid_tbl_len;
    }
    std::vector<ibv_gid_entry> table(addresses);
    const ssize_t count =
        verbs.query_gid_table(context, table.data(), table.size(), 0, sizeof(ibv_gid_entry));
    if (count < 0) return std::nullopt;
    std::vector<Path> paths;
    for (const ibv_gid_entry& entry : std::span(table).first(count)) {
      const ibv_port_attr& port = ports.at(entry.port_num - 1);
      paths.push_back({
          .device = name_,
          .port = static_cast<uint8_t>(entry.port_num),
          .gid_index = static_cast<int>(entry.gid_index),
          .fabric = fabric_of(entry),
          .gid = std::bit_cast<wire::Gid>(entry.gid),
          .lid = port.lid,
          .mtu = static_cast<uint16_t>(128 << port.active_mtu),
          .max_message = port.max_msg_sz,
          .active = port.state == IBV_PORT_ACTIVE,
          .needs_grh = (port.flags & IBV_QPF_GRH_REQUIRED) != 0,
          .location = location_,
      });
      std::ifstream(sysfs_ / "ports" / std::to_string(entry.port_num) / "rate") >>
          paths.back().gbps;
    }
    return paths;
  }

  uint64_t max_region() const override { return domain_->limits.max_mr_size; }

  Registration register_memory(Bytes bytes, Role role, Ordering ordering) override {
    ibv_mr* region = Library::get().reg_mr(domain_->pd.get(), bytes.data(), bytes.size(),
                                           address_of(bytes.data()), access_of(role, ordering));
    if (region == nullptr) {
      const int error = errno;
      std::string what = "cannot register " + std::to_string(bytes.size()) + " bytes";
      rlimit locked{};
      if (getrlimit(RLIMIT_MEMLOCK, &locked) == 0 && locked.rlim_cur != RLIM_INFINITY) {
        what += " (`ulimit -l` allows " + std::to_string(locked.rlim_cur) +
                " bytes, and each NIC counts the memory again: set it to unlimited)";
      }
      fail(what, error);
    }
    return adopt(bytes, region);
  }

  Registration register_dma_buf(Bytes bytes, int file, uint64_t offset,
                                Ordering ordering) override {
    ibv_mr* region = Library::get().reg_dmabuf_mr(
        domain_->pd.get(), offset, bytes.size(), address_of(bytes.data()), file,
        static_cast<int>(access_of(Role::kTarget, ordering)));
    if (region == nullptr) fail("cannot register a dma-buf", errno);
    return adopt(bytes, region);
  }

  std::unique_ptr<QueuePair> create_queue_pair(const Path& path, Role role,
                                               const wire::FabricOptions& options) override {
    return make_queue_pair(domain_, path, role, options);
  }

 private:
  // Reads the pending events, which would otherwise pile up in the kernel. Only DEVICE_FATAL
  // matters, since the other events also show as a failed request or in a port's state.
  bool has_failed() {
    auto event = zeroed<ibv_async_event>();
    while (Library::get().get_async_event(domain_->context.get(), &event) == 0) {
      if (event.event_type == IBV_EVENT_DEVICE_FATAL) failed_ = true;
      Library::get().ack_async_event(&event);
    }
    return failed_;
  }

  Registration adopt(Bytes bytes, ibv_mr* region) const {
    return {bytes, region->lkey, region->rkey,
            std::shared_ptr<ibv_mr>(region, [domain = domain_](ibv_mr* registered) {
              Library::get().dereg_mr(registered);
            })};
  }

  const std::string name_;
  const std::filesystem::path sysfs_;
  const Location location_;
  std::shared_ptr<Domain> domain_;
  std::atomic<bool> failed_ = false;
};

}  // namespace

const Library& Library::get() {
  static const Library kLibrary = load_library();
  return kLibrary;
}

void fail(const std::string& what, int error) {
  throw Refusal(Refusal::kTransport,
                "RDMA: " + what + ": " + std::generic_category().message(error));
}

std::shared_ptr<Device> Device::open(const std::string& name) {
  const DeviceList list;
  for (ibv_device* device : list.devices()) {
    if (name == device->name) return std::make_shared<VerbsDevice>(device);
  }
  fail(name, ENODEV);
}

std::vector<std::string> Device::names() {
  const DeviceList list;
  std::vector<std::string> names;
  for (const ibv_device* device : list.devices()) {
    // iWARP connects only through rdma_cm, and EFA has no reliable connections.
    if (device->transport_type == IBV_TRANSPORT_IB) names.emplace_back(device->name);
  }
  return names;
}

}  // namespace ctxmem::rdma
