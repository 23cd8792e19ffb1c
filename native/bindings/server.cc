#include "server/server.h"

#include "bindings/bindings.h"

namespace ctxmem::python {
namespace {

auto latencies(const Server& server) {
  const auto read = [](const Latency& latency) {
    return std::pair(latency.counts(), static_cast<double>(latency.total_ns()) / 1e9);
  };
  const auto& all = server.latencies();
  return std::map<std::string, std::pair<std::vector<uint64_t>, double>>{
      {"lookup", read(all.lookup)},
      {"get", read(all.get)},
      {"put", read(all.put)},
      {"flush", read(all.flush)}};
}

nb::list rdma_paths() {
  nb::list list;
  const auto found = rdma::Ports({}).current();
  for (const rdma::Path& path : found->paths) {
    list.append(nb::make_tuple(path.device, path.port, path.gid_index, path.fabric,
                               nb::bytes(path.gid.data(), path.gid.size()), path.mtu, path.active));
  }
  return list;
}

// The ports that a client would prefer for the GPU at that folder of sysfs, and how far they are.
auto nearest_ports(const std::string& gpu, const PathFilters& filters) {
  const rdma::ClientLocality locality{{}, {rdma::Location::of_device(gpu)}};
  std::vector<std::tuple<std::string, int, rdma::Distance>> ports;
  for (const rdma::PortPair& pair :
       rank_pairs(rdma::Ports(filters_of(filters)).current()->usable, std::nullopt, locality)) {
    if (pair.rank > 0) break;
    ports.emplace_back(pair.local.device, pair.local.port,
                       distance_between(pair.local.location, locality.locations));
  }
  return ports;
}

void restrict_to(
    Server& server,
    const std::vector<std::tuple<nb::bytes, Grant::Role, std::string, size_t>>& tuples) {
  std::map<std::string, Grant> grants;
  for (const auto& [digest, role, tenant, max_connections] : tuples) {
    grants[string_of(digest)] = {role, tenant, max_connections};
  }
  server.restrict_to(grants);
}

}  // namespace

void bind_server(nb::module_& module) {
  module.attr("FIRST_LATENCY_BOUND") = static_cast<double>(Latency::kFirstBound) / 1e9;
  nb::enum_<Grant::Role>(module, "Role")
      .value("TENANT", Grant::Role::kTenant)
      .value("NODE", Grant::Role::kNode)
      .value("OPERATOR", Grant::Role::kOperator);
  nb::enum_<wire::Fabric>(module, "Fabric")
      .value("INFINIBAND", wire::Fabric::kInfiniBand)
      .value("ROCE_V1", wire::Fabric::kRoceV1)
      .value("ROCE_V2", wire::Fabric::kRoceV2);
  nb::enum_<rdma::Distance>(module, "Distance")
      .value("SWITCH", rdma::Distance::kSwitch)
      .value("SWITCHES", rdma::Distance::kSwitches)
      .value("HOST_BRIDGE", rdma::Distance::kHostBridge)
      .value("NUMA_NODE", rdma::Distance::kNumaNode)
      .value("SYSTEM", rdma::Distance::kSystem);
  module.def("rdma_paths", rdma_paths);
  module.def("nearest_ports", nearest_ports);

  nb::class_<Server>(module, "Server")
      .def(
          "__init__",
          [](Server* self, Store& store, const std::string& host, uint16_t port,
             size_t max_connections, double stall_timeout) {
            new (self) Server(store, {host, port, max_connections, millis_of(stall_timeout)});
          },
          nb::keep_alive<1, 2>())
      .def_prop_ro("port", &Server::port)
      .def(
          "enable_rdma",
          [](Server& server, const PathFilters& filters, const FabricTuple& fabric) {
            server.enable_rdma(filters_of(filters),
                               choices_of(fabric).over({.relaxed_ordering = true}));
          },
          WithoutGil())
      .def("rdma_ports", &Server::rdma_ports)
      .def("set_tls", [](Server& server, const Tls& tls) { server.set_tls(tls.context); })
      .def("set_members",
           [](Server& server, const std::pair<std::string, uint16_t>& self,
              const std::pair<std::string, uint16_t>& backing, const Endpoints& all,
              uint16_t absent) {
             server.set_members({{self.first, self.second},
                                 {backing.first, backing.second},
                                 endpoints_of(all),
                                 absent});
           })
      .def("set_dram_readers",
           [](Server& server, const std::vector<std::string>& tenants) {
             server.set_dram_readers({tenants.begin(), tenants.end()});
           })
      .def("restrict_to", restrict_to)
      .def("close_unauthorized", &Server::close_unauthorized, WithoutGil())
      .def(
          "check_liveness",
          [](Server& server, double timeout) { return server.check_liveness(millis_of(timeout)); },
          WithoutGil())
      .def("replicated_spaces",
           [](const Server& server) {
             nb::list spaces;
             for (const std::string& space : server.replicated_spaces())
               spaces.append(bytes_of(space));
             return spaces;
           })
      .def("latencies", latencies)
      .def("start", &Server::start)
      .def("stop", &Server::stop, WithoutGil())
      .def("counters", &Server::counters, WithoutGil())
      .def("take_log", [](Server& server) { return take_log(server.journal()); });
}

}  // namespace ctxmem::python
