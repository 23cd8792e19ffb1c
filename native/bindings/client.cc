// Trusts its arguments: ctxmem/client checks them first.
#include "bindings/client.h"

#include "client/get.h"
#include "client/migrate.h"

namespace ctxmem::python {
namespace {

using namespace nb::literals;  // NOLINT(google-build-using-namespace)

using Parts = nb::ndarray<const int64_t, nb::shape<-1, 3>, nb::c_contig, nb::device::cpu>;
using Slices = nb::ndarray<const int64_t, nb::shape<-1, sizeof(codec::HeadSlice) / sizeof(int64_t)>,
                           nb::c_contig, nb::device::cpu>;
using Packing = std::optional<codec::Format>;
using Index = std::optional<Vector<int64_t>>;
// The fields of ctxmem.client.memory.Placement. The fourth is the GPU, or None for host memory.
using Placement = std::tuple<nb::object, Parts, Index, nb::object, std::optional<Slices>>;

Call::Target target_of(const nb::bytes& space, uint32_t block_bytes, const KeyArray& array,
                       Deadline deadline) {
  const Keys keys = keys_of(array);
  return {string_of(space), block_bytes, {keys.begin(), keys.end()}, after(deadline)};
}

bool is_on_gpu(const Placement& placement) { return !std::get<3>(placement).is_none(); }

Layout layout_of(const Placement& placement, Packing packing) {
  const auto& [owner, parts, index, gpu, slices] = placement;
  Layout layout{{}, vector_of(index), is_on_gpu(placement), packing};
  for (size_t i = 0; i < parts.shape(0); ++i) {
    layout.parts.push_back(
        {static_cast<uintptr_t>(parts(i, 0)), parts(i, 1), static_cast<size_t>(parts(i, 2))});
  }
  if (slices) {
    const auto* rows = reinterpret_cast<const codec::HeadSlice*>(slices->data());
    layout.slices.assign(rows, rows + slices->shape(0));
  }
  return layout;
}

void bind_calls(nb::class_<ClientHandle>& client) {
  client
      .def(
          "lookup",
          [](ClientHandle& self, const nb::bytes& space, const KeyArray& keys,
             LookupCall::Kind kind, Deadline deadline, bool wait, size_t replicas) {
            return self.start(
                std::make_shared<LookupCall>(target_of(space, 0, keys, deadline), kind, replicas),
                nb::none(), wait,
                kind == LookupCall::Kind::kPeek ? nullptr : self.get()->looked_up);
          },
          "space"_a, "keys"_a, "kind"_a, "deadline"_a = nb::none(), "wait"_a = true,
          "replicas"_a = 1)
      .def(
          "get",
          [](ClientHandle& self, const nb::bytes& space, const KeyArray& keys,
             const Placement& placement, uint32_t length, uint32_t offset, Packing packing,
             Deadline deadline, bool wait) {
            return self.start(std::make_shared<GetCall>(target_of(space, length, keys, deadline),
                                                        layout_of(placement, packing), offset,
                                                        self.get()->read_ahead),
                              std::get<0>(placement), wait, self.get()->got, is_on_gpu(placement));
          },
          "space"_a, "keys"_a, "placement"_a, nb::kw_only(), "length"_a, "offset"_a = 0,
          "packing"_a = nb::none(), "deadline"_a = nb::none(), "wait"_a = true)
      .def(
          "put",
          [](ClientHandle& self, const nb::bytes& space, const KeyArray& keys,
             const Placement& placement, uint32_t block_bytes,
             const std::optional<Vector<uint32_t>>& sizes, bool chain,
             const std::optional<KeyArray>& parent, const nb::bytes& session, const nb::bytes& salt,
             double ttl, size_t replicas, Packing packing, Deadline deadline, bool wait) {
            PutCall::Options options{
                {string_of(session), string_of(salt),
                 static_cast<uint64_t>(millis_of(ttl).count())},
                chain,
                parent ? std::optional(keys_of(*parent).front()) : std::nullopt,
                vector_of(sizes),
                replicas};
            return self.start(
                std::make_shared<PutCall>(target_of(space, block_bytes, keys, deadline),
                                          layout_of(placement, packing), std::move(options),
                                          self.get()->durability, self.get()->inflight_puts),
                std::get<0>(placement), wait, self.get()->put, is_on_gpu(placement));
          },
          "space"_a, "keys"_a, "placement"_a, nb::kw_only(), "block_bytes"_a, "sizes"_a.none(),
          "chain"_a, "parent"_a.none(), "session"_a, "salt"_a, "ttl"_a, "replicas"_a = 1,
          "packing"_a = nb::none(), "deadline"_a = nb::none(), "wait"_a = true)
      .def("session_call",
           [](ClientHandle& self, const nb::bytes& session, uint8_t action, double seconds,
              Deadline deadline) {
             wire::SessionRequest request{string_of(session), static_cast<SessionAction>(action),
                                          static_cast<uint64_t>(millis_of(seconds).count())};
             return self.start(std::make_shared<SessionCall>(std::move(request), after(deadline)),
                               nb::none(), true);
           })
      .def("migrate",
           [](ClientHandle& self, const nb::bytes& space, const KeyArray& keys,
              MigrateCall::Goal goal) {
             return self.start(std::make_shared<MigrateCall>(target_of(space, 0, keys, {}), goal,
                                                             self.get()->durability),
                               nb::none(), true);
           })
      .def("flush", [](ClientHandle& self, Deadline deadline) {
        return self.without_gil(
            [&](Client& c) { return c.durability.flush(c.cluster, after(deadline)); });
      });
}

void bind_client_enums(nb::module_& module) {
  nb::enum_<Transport>(module, "Transport")
      .value("AUTO", Transport::kAuto)
      .value("SHM", Transport::kShm)
      .value("RDMA", Transport::kRdma)
      .value("TCP", Transport::kTcp);
  nb::enum_<Reach>(module, "Reach")
      .value("NONE", Reach::kNone)
      .value("UNASKED", Reach::kUnasked)
      .value("BY_ADDRESS", Reach::kByAddress)
      .value("BY_DMA_BUF", Reach::kByDmaBuf);
  nb::enum_<LookupCall::Kind>(module, "LookupKind")
      .value("PREFIX", LookupCall::Kind::kPrefix)
      .value("EACH", LookupCall::Kind::kEach)
      .value("PEEK", LookupCall::Kind::kPeek)
      .value("SURVEY", LookupCall::Kind::kSurvey);
  nb::enum_<MigrateCall::Goal>(module, "MigrationGoal")
      .value("CHECK", MigrateCall::Goal::kCheck)
      .value("REPAIR", MigrateCall::Goal::kRepair)
      .value("COMPLETE", MigrateCall::Goal::kComplete)
      .value("REPLACE", MigrateCall::Goal::kReplace);
}

wire::Welcome greet(const std::string& host, uint16_t port, const std::string& token,
                    const std::optional<Tls>& tls, double timeout) {
  ClientStats stats;
  return Address::try_each(host, port, [&](const Address& address) {
    return Connection(address, {token, tls ? tls->context.get() : nullptr, host},
                      {millis_of(timeout)}, stats, wire::Purpose::kGreeting)
        .welcome();
  });
}

}  // namespace

void bind_client(nb::module_& module) {
  bind_client_enums(module);
  nb::class_<wire::Welcome>(module, "Welcome")
      .def_ro("version", &wire::Welcome::version)
      .def_prop_ro("name",
                   [](const wire::Welcome& welcome) {
                     const wire::Endpoint& self = welcome.members.self;
                     return bytes_of(self.host.empty() ? "" : self.text());
                   })
      .def_prop_ro("members",
                   [](const wire::Welcome& welcome) {
                     nb::list names;
                     for (const auto& member : welcome.members.all)
                       names.append(bytes_of(member.text()));
                     return names;
                   })
      .def_ro("control_port", &wire::Welcome::control_port)
      .def_ro("metrics_port", &wire::Welcome::metrics_port);
  module.def("greet", greet, WithoutGil());
  nb::class_<Tls>(module, "Tls")
      .def("__init__", [](Tls* self, bool for_node, const nb::bytes& ca, const nb::bytes& cert,
                          const nb::bytes& key, const std::string& server_name) {
        using Role = TlsContext::Role;
        new (self) Tls{std::make_shared<const TlsContext>(
            for_node ? Role::kNode : Role::kClient,
            TlsContext::Files{string_of(ca), string_of(cert), string_of(key)}, server_name)};
      });

  nb::class_<Memory>(module, "Memory")
      .def(nb::init<size_t>(), WithoutGil())
      .def("__init__", [](Memory* self, uintptr_t address,
                          size_t size) { new (self) Memory(Bytes(pointer_at(address), size)); })
      .def("__init__",
           [](Memory* self, uintptr_t address, size_t size, int dma_buf, uintptr_t its_address) {
             new (self) Memory(Bytes(pointer_at(address), size),
                               std::make_shared<const DmaBuf>(DmaBuf{Fd(dma_buf), its_address}));
           })
      .def("reach", &Memory::reach)
      .def_prop_ro("address",
                   [](const Memory& memory) { return address_of(memory.bytes().data()); });

  nb::class_<CallHandle>(module, "Call")
      .def("wait", &CallHandle::wait)
      .def("cancel", &CallHandle::cancel)
      .def("fail", [](const CallHandle& self) { self.call()->cancel(Status::kUnavailable); })
      .def("going", [](const CallHandle& self) { return self.call()->going(); })
      .def("width", [](const CallHandle& self) { return self.call()->width(); })
      .def("statuses", [](const CallHandle& self) { return copy_of(self.call()->statuses()); })
      .def("sizes", [](const CallHandle& self) { return copy_of(self.call()->sizes()); });

  nb::class_<ClientHandle> client(module, "Client");
  client
      .def(
          "__init__",
          [](ClientHandle* self, const Endpoints& endpoints, Transport transport,
             const std::string& token, const std::optional<Tls>& tls, double timeout,
             const PathFilters& filters, bool follow, bool diagnostic, size_t read_ahead_bytes,
             const FabricTuple& fabric) {
            new (self)
                ClientHandle({endpoints_of(endpoints), transport, token,
                              tls ? tls->context : nullptr, millis_of(timeout), filters_of(filters),
                              follow, diagnostic, read_ahead_bytes, choices_of(fabric)});
          },
          "endpoints"_a, nb::kw_only(), "transport"_a, "token"_a, "tls"_a.none(), "timeout"_a,
          "rdma_devices"_a, "follow"_a, "diagnostic"_a = false, "read_ahead_bytes"_a = 0,
          "fabric"_a)
      .def("first_failure",
           [](ClientHandle& self) -> std::optional<std::pair<nb::bytes, bool>> {
             const auto failure =
                 self.without_gil([](Client& c) { return c.cluster.first_failure(); });
             if (!failure) return std::nullopt;
             return std::pair(bytes_of(failure->reason), failure->denied);
           })
      .def("transport", [](ClientHandle& self) { return self.get()->cluster.transport(); })
      .def("nodes",
           [](ClientHandle& self) {
             const auto names = self.without_gil([](Client& c) {
               std::vector<std::string> up;
               const auto peers = c.cluster.peers(Steady::time_point::max());
               for (const Peer& peer : *peers) {
                 if (peer.pool->view().up) up.push_back(peer.name.text());
               }
               return up;
             });
             nb::list list;
             for (const std::string& name : names) list.append(bytes_of(name));
             return list;
           })
      .def("announce",
           [](ClientHandle& self, const Memory& memory) {
             self.without_gil([&](Client& c) { c.announce(memory.bytes()); });
           })
      .def("counters",
           [](ClientHandle& self) {
             return std::map<std::string, uint64_t>{
                 {"staged_bytes", self.get()->cluster.stats().staged_bytes},
                 {"mapped_bytes", self.get()->cluster.stats().mapped_bytes},
                 {"gpu_errors", self.get()->cluster.stats().gpu_errors},
                 {"read_ahead_bytes", self.get()->read_ahead->bytes()},
                 {"registrations", Region::registrations()}};
           })
      .def("copied_bytes",
           [](ClientHandle& self) { return self.get()->cluster.stats().copied_bytes.load(); })
      .def("outcomes",
           [](ClientHandle& self) {
             const auto client = self.get();
             const auto list = [](const Outcomes& all) {
               return std::vector<uint64_t>(all.begin(), all.end());
             };
             return std::tuple(list(*client->looked_up), list(*client->got), list(*client->put));
           })
      .def("take_log", &ClientHandle::log)
      .def("close", &ClientHandle::close);
  bind_calls(client);
  bind_gpu(module, client);
  bind_routing(module, client);
}

}  // namespace ctxmem::python
