// The client's searches for routers, and the locations that a scheduler hands to its workers.
#include "bindings/client.h"
#include "client/prefixes.h"
#include "client/remote_cluster.h"
#include "server/server_connection.h"

namespace ctxmem::python {
namespace {

using namespace nb::literals;  // NOLINT(google-build-using-namespace)

nb::tuple places_tuple(const PrefixPlaces& places) {
  nb::dict nodes;
  for (const auto& [name, by_tier] : places.nodes) nodes[bytes_of(name)] = by_tier;
  return nb::make_tuple(places.blocks, nodes);
}

nb::list spaces_list(const std::set<std::string>& spaces) {
  nb::list list;
  for (const std::string& space : spaces) list.append(bytes_of(space));
  return list;
}

nb::bytes encoded(const std::optional<ChainLocation>& location) {
  wire::Writer writer;
  if (location) writer(*location);
  return nb::bytes(writer.bytes.data(), writer.bytes.size());
}

}  // namespace

void bind_routing(nb::module_& module, nb::class_<ClientHandle>& client) {
  module.def("is_primary", [](const nb::bytes& space) {
    return wire::Namespace::decode(string_of(space)).is_primary();
  });
  client
      .def("find_prefix",
           [](ClientHandle& self, const nb::bytes& space, const KeyArray& keys, bool prefetch,
              Deadline deadline) {
             return places_tuple(self.without_gil([&, name = string_of(space)](Client& c) {
               return find_prefix(c.cluster, name, keys_of(keys), prefetch, after(deadline));
             }));
           })
      .def("list_spaces",
           [](ClientHandle& self, const std::string& model, const std::string& tenant,
              Deadline deadline) {
             return spaces_list(self.without_gil([&](Client& c) {
               return list_spaces(c.cluster, {model, tenant}, after(deadline));
             }));
           })
      .def("location_for_get",
           [](ClientHandle& self, const nb::bytes& space, const KeyArray& keys) {
             return encoded(self.get()->cluster.locations.for_get(
                 RemoteCluster::owner_of(string_of(space)), keys_of(keys)));
           })
      .def(
          "location_for_put",
          [](ClientHandle& self, const nb::bytes& space, const KeyArray& keys,
             const std::optional<KeyArray>& parent, size_t replicas, const nb::bytes& session) {
            const auto placed = self.get()->cluster.locations.for_put(
                RemoteCluster::owner_of(string_of(space)),
                parent ? std::optional(keys_of(*parent).front()) : std::nullopt, keys_of(keys),
                replicas, {string_of(session), {}});
            return encoded(placed ? std::optional(placed->location) : std::nullopt);
          },
          "space"_a, "keys"_a, "parent"_a.none(), "replicas"_a, "session"_a)
      .def("adopt_location", [](ClientHandle& self, const nb::bytes& space, const KeyArray& keys,
                                const nb::bytes& bytes, size_t replicas) {
        ChainLocation location;
        wire::Reader reader({static_cast<const std::byte*>(bytes.data()), bytes.size()});
        reader(location);
        self.get()->cluster.locations.add(RemoteCluster::owner_of(string_of(space)), keys_of(keys),
                                          location, replicas, false);
      });

  // The same two questions, for a node that is on its own.
  module.def("find_prefix",
             [](Store& store, const nb::bytes& space, const KeyArray& keys, bool prefetch) {
               PrefixPlaces places;
               {
                 const std::string name = string_of(space);
                 const nb::gil_scoped_release released;
                 const Found found =
                     store.find(name, keys_of(keys), prefetch ? Intent::kPrefetch : Intent::kPeek);
                 places.blocks = leading_hits(found.outcomes);
                 places.add("", std::span(found.outcomes).first(places.blocks));
               }
               return places_tuple(places);
             });
  module.def("list_spaces", [](Store& store, const std::string& model, const std::string& tenant) {
    std::set<std::string> spaces;
    {
      const nb::gil_scoped_release released;
      for (const wire::Namespace& space : model_spaces(store, model, tenant).spaces) {
        spaces.insert(space.encode());
      }
    }
    return spaces_list(spaces);
  });
}

}  // namespace ctxmem::python
