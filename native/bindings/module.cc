#include "bindings/bindings.h"

NB_MODULE(_native, module) {
  namespace python = ctxmem::python;
  // Clients and buffers may well be alive when the interpreter exits.
  nanobind::set_leak_warnings(false);
  const nanobind::exception<std::runtime_error> failure(module, "Failure");
  module.attr("OLDEST_VERSION") = ctxmem::wire::kOldestVersion;
  module.attr("NEWEST_VERSION") = ctxmem::wire::kNewestVersion;
  python::bind_client(module);
  python::bind_codec(module);
  python::bind_recovery(module);
  python::bind_store(module);
  python::bind_server(module);
  python::bind_simulator(module);
  python::bind_tiers(module);
  python::bind_flash(module);
}
