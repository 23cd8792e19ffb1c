// Trusts its arguments: ctxmem/tiers is its only caller.
#include "bindings/manifests.h"
#include "store/store.h"

namespace ctxmem::python {
namespace {

void bind_batch(nb::module_& module) {
  nb::class_<Batch>(module, "Batch")
      .def("origins", [](const Batch& batch) { return tuples_of(batch.origins); })
      .def("rows", [](const Batch& batch) { return copy_of(batch.rows); })
      .def_ro("first_piece", &Batch::first_piece)
      .def("pieces",
           [](const Batch& batch) {
             std::vector<std::pair<uintptr_t, size_t>> pieces;
             pieces.reserve(batch.pieces.size());
             for (const Bytes piece : batch.pieces)
               pieces.emplace_back(address_of(piece.data()), piece.size());
             return pieces;
           })
      .def("abandon", &Batch::abandon);
}

void bind_queues(nb::class_<TierPort>& port) {
  port.def("enable", &TierPort::enable)
      .def("set_writable", &TierPort::set_writable)
      .def("close", &TierPort::close)
      .def(
          "take_dirty",
          [](TierPort& self, size_t max_bytes, size_t max_blocks, double wait) {
            return self.take_dirty(max_bytes, max_blocks, millis_of(wait));
          },
          WithoutGil(), nb::keep_alive<0, 1>())
      .def("appraise",
           [](TierPort& self, const Batch& batch) { return copy_of(self.appraise(batch)); })
      .def(
          "written",
          [](TierPort& self, Batch& batch, SegmentId segment, const RowBytes& rows) {
            self.written(batch, segment, rows_of(rows));
          },
          WithoutGil())
      .def("put_back", &TierPort::put_back, WithoutGil())
      .def(
          "take_sync", [](TierPort& self, double wait) { return self.take_sync(millis_of(wait)); },
          WithoutGil())
      .def("synced", &TierPort::synced)
      .def("count_loss", &TierPort::count_loss)
      .def("last_ticket", &TierPort::last_ticket)
      .def("purges", &TierPort::purges)
      .def("evicted_and_stored", &TierPort::evicted_and_stored)
      .def("take_loads", &TierPort::take_loads, WithoutGil(), nb::keep_alive<0, 1>())
      .def(
          "loaded",
          [](TierPort& self, Batch& batch, const Vector<uint8_t>& outcomes) {
            self.loaded(batch, {reinterpret_cast<const TierPort::Outcome*>(outcomes.data()),
                                outcomes.size()});
          },
          WithoutGil());
}

void bind_mirror(nb::class_<TierPort>& port) {
  using Origins = std::vector<OriginTuple>;
  using Segments = std::vector<SegmentId>;
  port.def("add_segment", &TierPort::add_segment, WithoutGil())
      .def(
          "seal_segment",
          [](TierPort& self, SegmentId segment, VolumeId volume, uint64_t size, double packing) {
            self.seal_segment(segment, {volume, size, packing});
          },
          WithoutGil())
      .def("survey_volume", &TierPort::survey_volume, WithoutGil())
      .def("move_segment",
           [](TierPort& self, SegmentId segment, Tier tier, const Origins& origins,
              const RowBytes& rows) {
             with_manifest(origins, rows,
                           [&](ManifestView view) { self.move_segment(segment, tier, view); });
           })
      .def(
          "set_online",
          [](TierPort& self, const Segments& ids, bool on) { self.set_online(ids, on); },
          WithoutGil())
      .def(
          "remove_segments", [](TierPort& self, const Segments& ids) { self.remove_segments(ids); },
          WithoutGil())
      .def(
          "live_bytes", [](TierPort& self, const Segments& ids) { return self.live_bytes(ids); },
          WithoutGil())
      .def("adopt",
           [](TierPort& self, SegmentId segment, const Origins& origins, const RowBytes& rows) {
             with_manifest(origins, rows, [&](ManifestView view) { self.adopt(segment, view); });
           })
      .def("survey",
           [](TierPort& self, SegmentId segment, const Origins& origins, const RowBytes& rows) {
             return copy_of(with_manifest(
                 origins, rows, [&](ManifestView view) { return self.survey(segment, view); }));
           })
      .def("relocate",
           [](TierPort& self, SegmentId from, const Origins& origins, const RowBytes& rows,
              SegmentId to, const Vector<uint32_t>& offsets) {
             with_manifest(origins, rows, [&](ManifestView view) {
               self.relocate(from, view, to, span_of(offsets));
             });
           })
      .def(
          "trim", [](TierPort& self, uint64_t stored_bytes) { return self.trim(stored_bytes); },
          WithoutGil())
      .def("purge", &TierPort::purge, WithoutGil())
      .def(
          "finish_erasure",
          [](TierPort& self, double timeout) { return self.finish_erasure(millis_of(timeout)); },
          WithoutGil())
      .def("locate",
           [](TierPort& self, const KeyArray& keys) {
             nb::list found;
             for (const auto& seen : without_gil([&] { return self.locate(keys_of(keys)); })) {
               found.append(
                   nb::make_tuple(seen.key, tuple_of(seen.origin), seen.in_dram, seen.segment));
             }
             return found;
           })
      .def("spaces",
           [](TierPort& self) {
             nb::dict spaces;
             for (const auto& [space, totals] : without_gil([&] { return self.spaces(); })) {
               spaces[bytes_of(space)] = totals;
             }
             return spaces;
           })
      .def("counters", &TierPort::counters, WithoutGil());
}

}  // namespace

void bind_tiers(nb::module_& module) {
  module.def("origin_overhead", origin_overhead);
  module.attr("ROW_OVERHEAD") = kRowOverhead;
  nb::enum_<Tier>(module, "Tier")
      .value("FLASH", Tier::kFlash)
      .value("OBJECT", Tier::kObject)
      .value("PEER", Tier::kPeer);
  nb::enum_<Worth>(module, "Worth", nb::is_arithmetic())
      .value("DEAD", Worth::kDead)
      .value("LIVE", Worth::kLive)
      .value("WANTED", Worth::kWanted);
  nb::enum_<TierPort::Outcome>(module, "LoadOutcome", nb::is_arithmetic())
      .value("FAILED", TierPort::Outcome::kFailed)
      .value("FILLED", TierPort::Outcome::kFilled)
      .value("DAMAGED", TierPort::Outcome::kDamaged);
  module.attr("SEGMENT_IDS") = kSegmentIds;
  nb::class_<SegmentTable::Candidate>(module, "Candidate")
      .def_ro("id", &SegmentTable::Candidate::id)
      .def_ro("live_bytes", &SegmentTable::Candidate::live_bytes);
  using Survey = TierPort::VolumeSurvey;
  nb::class_<Survey>(module, "VolumeSurvey")
      .def_prop_ro("size", [](const Survey& self) { return self.usage.size; })
      .def_prop_ro("live_bytes", [](const Survey& self) { return self.usage.live_bytes; })
      .def_ro("emptiest", &Survey::emptiest)
      .def_ro("oldest", &Survey::oldest);
  bind_batch(module);
  nb::class_<TierPort> port(module, "TierPort");
  bind_queues(port);
  bind_mirror(port);
}

}  // namespace ctxmem::python
