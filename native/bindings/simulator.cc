#include "simulate/simulator.h"

#include "bindings/bindings.h"
#include "simulate/optimum.h"
#include "simulate/pool_simulator.h"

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

// Returns PoolSimulator::Outcome for each request.
nb::bytearray simulate_pool(const Vector<int32_t>& parents, const Vector<int64_t>& times_ms,
                            const Vector<int32_t>& leaves, size_t nodes, size_t blocks_per_node,
                            uint32_t block_tokens) {
  std::vector<PoolSimulator::Outcome> outcomes;
  {
    const nb::gil_scoped_release released;
    const Forest forest(span_of(parents));
    PoolSimulator simulator({nodes, blocks_per_node, block_tokens});
    for (size_t i = 0; i < std::min(times_ms.size(), leaves.size()); ++i) {
      const std::vector<Key> keys = forest.keys_to(leaves(i));
      outcomes.push_back(keys.empty() ? PoolSimulator::Outcome{}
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
              size_t dram_blocks, size_t flash_blocks, size_t engines, size_t hbm_blocks) {
             new (self) Simulator(Forest(span_of(parents)), {policy_of(policy), dram_blocks,
                                                             flash_blocks, engines, hbm_blocks});
           })
      .def("run", [](Simulator& simulator, const Requests& rows) {
        return copy_of(play_all(simulator, rows));
      });

  module.def("simulate_pool", simulate_pool);
  module.def("optimum",
             [](const Vector<int32_t>& parents, const Vector<int32_t>& leaves, uint64_t capacity) {
               const nb::gil_scoped_release released;
               return optimum(Forest(span_of(parents)), span_of(leaves), capacity);
             });
}

}  // namespace ctxmem::python
