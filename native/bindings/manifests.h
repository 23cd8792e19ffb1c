// Manifests as Python passes them: a list of origins, and the rows' bytes.
#pragma once

#include "bindings/bindings.h"
#include "store/tier_port.h"

namespace ctxmem::python {

using OriginTuple = std::tuple<nb::bytes, nb::bytes, nb::bytes, uint64_t>;
using RowBytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

inline OriginTuple tuple_of(const Origin& origin) {
  return {bytes_of(origin.space), bytes_of(origin.label.session), bytes_of(origin.label.salt),
          origin.label.ttl_ms};
}

inline std::span<Row> rows_of(const RowBytes& bytes) {
  check(address_of(bytes.data()) % alignof(Row) == 0 || bytes.size() == 0);
  return {reinterpret_cast<Row*>(bytes.data()), bytes.size() / sizeof(Row)};
}

inline std::vector<OriginTuple> tuples_of(std::span<const Origin> origins) {
  std::vector<OriginTuple> tuples;
  tuples.reserve(origins.size());
  for (const Origin& origin : origins) tuples.push_back(tuple_of(origin));
  return tuples;
}

// Calls work(ManifestView) without the GIL.
template <typename Work>
auto with_manifest(const std::vector<OriginTuple>& tuples, const RowBytes& rows, Work work) {
  std::vector<Origin> origins;
  origins.reserve(tuples.size());
  for (const auto& [space, session, salt, ttl_ms] : tuples) {
    origins.push_back({string_of(space), {string_of(session), string_of(salt), ttl_ms}});
  }
  const nb::gil_scoped_release released;
  return work(ManifestView{origins, rows_of(rows)});
}

}  // namespace ctxmem::python
