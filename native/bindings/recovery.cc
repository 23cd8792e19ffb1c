#include "bindings/bindings.h"
#include "store/store.h"

namespace ctxmem::python {
namespace {

Recovery::Report restore(Recovery& recovery, uint64_t latest_tombstone,
                         const nb::callable& is_void) {
  const nb::gil_scoped_release released;
  return recovery.restore(
      latest_tombstone, [&](const std::string& space, const Label& label, uint64_t obeyed) {
        const nb::gil_scoped_acquire acquired;
        return nb::cast<bool>(
            is_void(bytes_of(space), bytes_of(label.session), bytes_of(label.salt), obeyed));
      });
}

}  // namespace

void bind_recovery(nb::module_& module) {
  nb::enum_<Recovery::Progress>(module, "Progress")
      .value("WORKING", Recovery::Progress::kWorking)
      .value("WAITING", Recovery::Progress::kWaiting)
      .value("DONE", Recovery::Progress::kDone);

  nb::class_<Recovery::Report>(module, "RecoveryReport")
      .def_ro("kept", &Recovery::Report::kept)
      .def_ro("dropped", &Recovery::Report::dropped)
      .def_ro("damaged_records", &Recovery::Report::damaged_records)
      .def_ro("was_incomplete", &Recovery::Report::was_incomplete);

  nb::class_<Recovery>(module, "Recovery")
      .def("restore", restore)
      .def("note_tombstone", &Recovery::note_tombstone, WithoutGil())
      .def("advance", &Recovery::advance, WithoutGil())
      .def("checkpoint", &Recovery::checkpoint, WithoutGil())
      .def("failures", [](const Recovery& recovery) {
        const auto [damaged, unrecorded] = recovery.failures();
        return std::pair(damaged, unrecorded);
      });
}

}  // namespace ctxmem::python
