#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "base/journal.h"
#include "movers/rdma_paths.h"
#include "wire/messages.h"

namespace ctxmem::python {

namespace nb = nanobind;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
using KeyArray = nb::ndarray<const uint8_t, nb::shape<-1, 16>, nb::c_contig, nb::device::cpu>;
template <typename T>
using Vector = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using PathFilters = std::vector<std::tuple<std::string, std::optional<int>, std::optional<int>>>;

// The fields of rdma::FabricChoices.
using FabricTuple =
    std::tuple<std::optional<uint8_t>, std::optional<uint8_t>, std::optional<uint16_t>,
               std::optional<uint8_t>, std::optional<bool>>;
using Endpoints = std::vector<std::pair<std::string, uint16_t>>;

// Any contiguous buffer, as bytes. nb::ndarray would quietly copy one of another type or shape.
class Buffer {
 public:
  Buffer(nb::handle object, int flags) {
    if (PyObject_GetBuffer(object.ptr(), &view_, flags) != 0) throw nb::python_error();
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(&view_); }

  Bytes bytes() const { return {static_cast<std::byte*>(view_.buf), size_t(view_.len)}; }

 private:
  Py_buffer view_{};
};

struct Tls {
  std::shared_ptr<const TlsContext> context;
};

inline std::vector<wire::Endpoint> endpoints_of(const Endpoints& pairs) {
  std::vector<wire::Endpoint> endpoints;
  for (const auto& [host, port] : pairs) endpoints.push_back({host, port});
  return endpoints;
}

// For work whose result is turned into Python objects afterwards.
auto without_gil(const auto& work) {
  const nb::gil_scoped_release released;
  return work();
}

inline Keys keys_of(const KeyArray& array) {
  return {reinterpret_cast<const Key*>(array.data()), array.shape(0)};
}

template <typename T>
std::vector<T> vector_of(const std::optional<Vector<T>>& array) {
  return array ? std::vector<T>(array->data(), array->data() + array->size()) : std::vector<T>();
}

template <typename T>
std::span<const T> span_of(const Vector<T>& array) {
  return {array.data(), array.size()};
}

template <typename T>
nb::bytearray copy_of(const std::vector<T>& items) {
  return nb::bytearray(items.data(), items.size() * sizeof(T));
}

inline std::string string_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
inline nb::bytes bytes_of(std::string_view text) { return nb::bytes(text.data(), text.size()); }

inline Millis millis_of(double seconds) {
  constexpr double kDecade = 3.2e8;  // for ever, without overflow
  return std::chrono::ceil<Millis>(std::chrono::duration<double>(std::min(seconds, kDecade)));
}

inline Policy policy_of(const std::string& name) {
  if (name != "adaptive" && name != "lru") throw std::invalid_argument("no such policy");
  return name == "lru" ? Policy::kLru : Policy::kAdaptive;
}

inline std::vector<rdma::PathFilter> filters_of(const PathFilters& tuples) {
  std::vector<rdma::PathFilter> filters;
  for (const auto& [device, port, gid_index] : tuples) filters.push_back({device, port, gid_index});
  return filters;
}

inline rdma::FabricChoices choices_of(const FabricTuple& fabric) {
  return std::apply([](auto... fields) { return rdma::FabricChoices{fields...}; }, fabric);
}

// As bytes, since a line may quote a peer.
inline nb::list take_log(Journal& journal) {
  nb::list lines;
  for (const auto& [level, text] : journal.take())
    lines.append(nb::make_tuple(level, bytes_of(text)));
  return lines;
}

void bind_client(nb::module_& module);
void bind_codec(nb::module_& module);
void bind_flash(nb::module_& module);
void bind_recovery(nb::module_& module);
void bind_server(nb::module_& module);
void bind_store(nb::module_& module);
void bind_simulator(nb::module_& module);
void bind_tiers(nb::module_& module);

}  // namespace ctxmem::python
