#include "bindings/bindings.h"
#include "server/server.h"

namespace ctxmem::python {
namespace {

uint64_t steady_ms() {
  return std::chrono::duration_cast<Millis>(Steady::now().time_since_epoch()).count();
}

}  // namespace

void bind_node(nb::module_& module) {
  nb::class_<Store::Group>(module, "Group")
      .def_prop_ro("space", [](const Store::Group& group) { return bytes_of(group.space); })
      .def_prop_ro("session",
                   [](const Store::Group& group) { return bytes_of(group.label.session); })
      .def_ro("blocks", &Store::Group::blocks)
      .def_ro("bytes", &Store::Group::bytes);

  nb::class_<Store>(module, "Store")
      .def(
          "__init__",
          [](Store* self, size_t capacity, size_t max_blocks) {
            new (self) Store({capacity, max_blocks}, steady_ms);
          },
          nb::arg("capacity"), nb::arg("max_blocks"), WithoutGil())
      .def("lookup",
           [](Store& store, const nb::bytes& space, const KeyArray& keys) {
             const std::string name = string_of(space);
             const nb::gil_scoped_release released;
             return store.lookup(name, keys_of(keys));
           })
      .def("sweep", &Store::sweep, WithoutGil())
      .def("groups", &Store::groups, WithoutGil())
      .def("counters", &Store::counters, WithoutGil());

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
          [](Server& server, const Wishes& wishes) {
            return server.enable_rdma(wishes_of(wishes));
          },
          WithoutGil())
      .def("start", &Server::start)
      .def("stop", &Server::stop, WithoutGil())
      .def("counters", &Server::counters, WithoutGil())
      .def("take_log", [](Server& server) { return take_log(server.journal()); });
}

}  // namespace ctxmem::python
