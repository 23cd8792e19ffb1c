#include "simulate/simulator.h"

#include "bindings/bindings.h"
#include "simulate/cluster_simulator.h"
#include "simulate/forest_builder.h"
#include "simulate/lru.h"
#include "simulate/optimum.h"

namespace ctxmem::python {
namespace {

using Requests = nb::ndarray<const int64_t, nb::shape<-1, 6>, nb::c_contig, nb::device::cpu>;

std::vector<Simulator::Outcome> play_all(Simulator& simulator, const Requests& rows) {
  const nb::gil_scoped_release released;
  std::vector<Simulator::Outcome> outcomes;
  outcomes.reserve(rows.shape(0));
  for (size_t i = 0; i < rows.shape(0); ++i) {
    outcomes.push_back(
        simulator.play({rows(i, 0), rows(i, 1), rows(i, 2), rows(i, 3), rows(i, 4), rows(i, 5)}));
  }
  return outcomes;
}

nb::bytearray copy_from(const std::vector<int32_t>& column, size_t first) {
  const auto rest = std::span(column).subspan(std::min(first, column.size()));
  return nb::bytearray(rest.data(), rest.size_bytes());
}

// Returns ClusterSimulator::Outcome for each request.
nb::bytearray simulate_cluster(const Vector<int32_t>& parents, const Vector<int64_t>& times_ms,
                               const Vector<int32_t>& leaves, size_t nodes, size_t blocks_per_node,
                               uint32_t block_tokens) {
  std::vector<ClusterSimulator::Outcome> outcomes;
  {
    const nb::gil_scoped_release released;
    const Forest forest(span_of(parents));
    ClusterSimulator simulator({nodes, blocks_per_node, block_tokens});
    for (size_t i = 0; i < std::min(times_ms.size(), leaves.size()); ++i) {
      const std::vector<Key> keys = forest.keys_to(leaves(i));
      outcomes.push_back(keys.empty() ? ClusterSimulator::Outcome{}
                                      : simulator.play(times_ms(i), keys));
    }
  }
  return copy_of(outcomes);
}

}  // namespace

void bind_simulator(nb::module_& module) {
  nb::class_<Simulator>(module, "Simulator")
      .def("__init__",
           [](Simulator* self, const Vector<int32_t>& parents, const std::string& policy,
              size_t dram_blocks, size_t flash_blocks) {
             new (self) Simulator(Forest(span_of(parents)),
                                  {policy_of(policy), dram_blocks, flash_blocks});
           })
      .def("run", [](Simulator& simulator, const Requests& rows) {
        return copy_of(play_all(simulator, rows));
      });

  nb::class_<ForestBuilder>(module, "ForestBuilder")
      .def(nb::init<>())
      .def("add", [](ForestBuilder& self,
                     const nb::bytes& ids) { return self.add({ids.c_str(), ids.size()}); })
      .def("grow", &ForestBuilder::grow)
      .def("new_scope", &ForestBuilder::new_scope)
      .def("__len__", [](const ForestBuilder& self) { return self.parents().size(); })
      .def("depth", [](const ForestBuilder& self,
                       int32_t block) { return block < 0 ? 0 : self.depths().at(block); })
      .def("parents_from",
           [](const ForestBuilder& self, size_t first) { return copy_from(self.parents(), first); })
      .def("depths_from",
           [](const ForestBuilder& self, size_t first) { return copy_from(self.depths(), first); });

  module.def("lru_hits", [](const Vector<int32_t>& parents, const Vector<int64_t>& leaves,
                            const Vector<int64_t>& engines, uint64_t capacity) {
    return copy_of(without_gil([&] {
      return lru_hits(Forest(span_of(parents)), span_of(leaves), span_of(engines), capacity);
    }));
  });
  module.def("simulate_cluster", simulate_cluster);
  module.def("optimum",
             [](const Vector<int32_t>& parents, const Vector<int32_t>& leaves, uint64_t capacity) {
               const nb::gil_scoped_release released;
               return optimum(Forest(span_of(parents)), span_of(leaves), capacity);
             });
}

}  // namespace ctxmem::python
