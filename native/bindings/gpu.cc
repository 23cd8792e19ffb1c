#include <nanobind/stl/shared_ptr.h>

#include "bindings/client.h"

namespace ctxmem::python {
namespace {

// Calls a ctxmem.client.gpu.driver.Driver. It is the one place where a CUDA error is caught.
class PythonDriver final : public GpuDriver {
 public:
  explicit PythonDriver(nb::object driver)
      : driver_(std::move(driver)), has_kernels_(nb::cast<bool>(driver_.attr("has_kernels"))) {}

  bool has_kernels() override { return has_kernels_; }
  void pin(Bytes memory) override { call("pin", address_of(memory.data()), memory.size()); }
  void unpin(Bytes memory) noexcept override {
    try {
      call("unpin", address_of(memory.data()));
    } catch (const std::exception&) {
      return;  // The GPU's context has failed, and takes its pins with it.
    }
  }
  bool await_caller() override { return call("await_caller"); }
  void run(std::span<Row> copies, std::span<Row> units) override {
    call("run", address_of(copies.data()), copies.size(), units.size());
  }

 private:
  bool call(const char* method, auto... arguments) {
    const nb::gil_scoped_acquire held;
    try {
      return driver_.attr(method)(arguments...).is(nb::bool_(true));
    } catch (const nb::python_error& error) {
      throw GpuError(std::string("blocks miss, since the GPU has failed: ") +
                     nb::repr(error.value()).c_str());
    }
  }

  const nb::object driver_;
  const bool has_kernels_;
};

}  // namespace

void bind_gpu(nb::module_& module, nb::class_<ClientHandle>& client) {
  nb::enum_<GpuWorker::Path>(module, "GpuPath")
      .value("STAGED", GpuWorker::Path::kStaged)
      .value("MAPPED", GpuWorker::Path::kMapped)
      .value("DIRECT", GpuWorker::Path::kDirect);
  nb::class_<GpuDirect>(module, "GpuDirect").def(nb::init<>());
  nb::class_<GpuWorker>(module, "GpuWorker")
      .def("__init__", [](GpuWorker* self, nb::object driver, std::shared_ptr<GpuDirect> direct,
                          uintptr_t probe_word) {
        new (self) GpuWorker(std::make_unique<PythonDriver>(std::move(driver)), std::move(direct),
                             probe_word);
      });
  nb::class_<MappedArena>(module, "MappedArena")
      .def_prop_ro("address",
                   [](const MappedArena& arena) { return address_of(arena.pages().data()); })
      .def_prop_ro("size", [](const MappedArena& arena) { return arena.pages().size(); })
      .def_prop_rw(
          "pinned_bytes", [](const MappedArena& arena) { return arena.pinned_bytes.load(); },
          [](MappedArena& arena, size_t bytes) { arena.pinned_bytes = bytes; })
      // The count of references includes the one that Python's object holds.
      .def("abandoned",
           [](const MappedArena& arena) { return arena.weak_from_this().use_count() <= 1; });

  client
      .def("run_on_gpu",
           [](ClientHandle& self, const CallHandle& handle, GpuWorker& worker) {
             const auto call = handle.call();
             self.without_gil([&](Client& c) { call->run(c.cluster, {}, &worker); });
           })
      .def("add_gpu",
           [](ClientHandle& self, const std::string& sysfs_folder) {
             self.without_gil(
                 [&](Client& c) { c.add_gpu(rdma::Location::of_device(sysfs_folder)); });
           })
      .def("gpu_paths",
           [](ClientHandle& self, GpuWorker& worker) {
             return self.without_gil([&](Client& c) { return c.gpu_paths(worker); });
           })
      .def("count_gpu_error", [](ClientHandle& self) { ++self.get()->cluster.stats().gpu_errors; })
      .def("mapped_arenas", [](ClientHandle& self) {
        return self.without_gil([](Client& c) { return c.mapped_arenas(); });
      });
}

}  // namespace ctxmem::python
