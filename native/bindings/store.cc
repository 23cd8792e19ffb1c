#include "store/store.h"
#include "bindings/bindings.h"
#include "wire/messages.h"

namespace ctxmem::python {
namespace {

constexpr size_t kGhostEntries = size_t{2} << 20;

// Unix time, since times of use outlive the process; but it never jumps.
Store::Clock steady_unix_clock() {
  const auto offset =
      std::chrono::system_clock::now().time_since_epoch() - Steady::now().time_since_epoch();
  return [offset] {
    return std::chrono::floor<Millis>(Steady::now().time_since_epoch() + offset).count();
  };
}

bool is_recurrent(std::string_view space) {
  return wire::Namespace::decode(wire::Namespace::without_tenant(space))
      .group.starts_with("recurrent");
}

template <auto kCall>
size_t call_with_keys(Store& store, const nb::bytes& space, const KeyArray& keys) {
  const std::string name = string_of(space);
  const nb::gil_scoped_release released;
  return std::invoke(kCall, store, name, keys_of(keys));
}

size_t uncounted_lookup(Store& store, std::string_view space, Keys keys) {
  return leading_hits(store.seek(space, keys, true));
}

nb::dict interests(Store& store) {
  const Interests all = [&] {
    const nb::gil_scoped_release released;
    return store.interests();
  }();
  nb::dict by_space;
  for (const auto& [space, one] : all)
    by_space[bytes_of(space)] = nb::make_tuple(one.asked, one.found);
  return by_space;
}

nb::list turns(Store& store, const std::string& tenant, const std::string& session,
               const std::vector<uint64_t>& ends) {
  const auto found = [&] {
    const nb::gil_scoped_release released;
    return store.turns(tenant, session, ends);
  }();
  nb::list list;
  for (const auto& [space, turn] : found) {
    list.append(nb::make_tuple(bytes_of(space), turn.time_ms, turn.end, turn.asked, turn.found,
                               turn.late, turn.lost,
                               kOutcomeNames[static_cast<size_t>(turn.next)]));
  }
  return list;
}

void allow(Store& store,
           const std::map<std::string, std::tuple<uint64_t, double, uint64_t, double>>& tuples) {
  std::map<std::string, Allowance> allowances;
  for (const auto& [name, tuple] : tuples) {
    const auto [quota, share, room, ttl] = tuple;
    allowances[name] = {quota, share, room, static_cast<uint64_t>(millis_of(ttl).count())};
  }
  store.allow(allowances);
}

nb::tuple scan_page(Store& store, EntryId from, bool leaves_only) {
  const Store::ScanPage found = [&] {
    const nb::gil_scoped_release released;
    return store.scan_page(from, leaves_only);
  }();
  nb::list spaces;
  for (const auto& [space, members] : found.by_space) {
    spaces.append(nb::make_tuple(bytes_of(space), copy_of(members.roots), copy_of(members.others)));
  }
  return nb::make_tuple(spaces, found.next);
}

}  // namespace

void bind_store(nb::module_& module) {
  nb::class_<Store::Group>(module, "Group")
      .def_prop_ro("space", [](const Store::Group& group) { return bytes_of(group.space); })
      .def_prop_ro("session",
                   [](const Store::Group& group) { return bytes_of(group.label.session); })
      .def_prop_ro("salt", [](const Store::Group& group) { return bytes_of(group.label.salt); })
      .def_ro("blocks", &Store::Group::blocks)
      .def_ro("bytes", &Store::Group::bytes)
      .def_ro("dram_blocks", &Store::Group::dram_blocks)
      .def_prop_ro("flash_blocks", [](const Store::Group& group) { return group.cold_blocks[0]; })
      .def_prop_ro("object_blocks", [](const Store::Group& group) { return group.cold_blocks[1]; })
      .def_prop_ro("peer_blocks", [](const Store::Group& group) { return group.cold_blocks[2]; });

  nb::class_<Store>(module, "Store")
      .def(
          "__init__",
          [](Store* self, size_t capacity, size_t max_blocks, bool prefetch,
             const std::string& policy, double ttl, uint64_t pin_quota, uint64_t max_name_bytes) {
            new (self) Store({capacity,
                              max_blocks,
                              prefetch,
                              {policy_of(policy), is_recurrent},
                              static_cast<uint64_t>(millis_of(ttl).count()),
                              pin_quota,
                              wire::Namespace::tenant_in,
                              kGhostEntries,
                              max_name_bytes},
                             steady_unix_clock());
          },
          nb::arg("capacity"), nb::arg("max_blocks"), nb::arg("prefetch"),
          nb::arg("policy") = "adaptive", nb::arg("ttl") = 0, nb::arg("pin_quota") = 0,
          nb::arg("max_name_bytes") = UINT64_MAX, WithoutGil())
      .def(
          "session_call",
          [](Store& store, const std::string& tenant, const std::string& session, uint8_t action,
             double seconds) {
            const SessionReply reply = store.session_call(
                session, static_cast<SessionAction>(action), millis_of(seconds).count(), tenant);
            return std::pair(reply.status == Status::kOk, reply.blocks);
          },
          WithoutGil())
      .def("unpin",
           [](Store& store, const std::optional<std::string>& tenant,
              const std::optional<nb::bytes>& session) {
             store.unpin(tenant, session ? std::optional(string_of(*session)) : std::nullopt);
           })
      .def("allow", allow)
      .def("set_open", &Store::set_open, WithoutGil())
      .def("scan_page", scan_page)
      .def("peek",
           [](Store& store, const nb::bytes& space, const KeyArray& keys) {
             return copy_of(store.peek(string_of(space), keys_of(keys)));
           })
      .def("tenant_counters", &Store::tenant_counters, WithoutGil())
      .def("lookup", call_with_keys<uncounted_lookup>)
      .def("interests", interests)
      .def("turns", turns)
      .def("prefetch", call_with_keys<&Store::prefetch>)
      .def(
          "flush",
          [](Store& store, uint64_t ticket, double timeout) {
            return store.flush(ticket, millis_of(timeout)).state == FlushState::kSynced;
          },
          WithoutGil())
      .def("memory",
           [](const Store& store) {
             return std::pair(address_of(store.memory().data()), store.memory().size());
           })
      .def("sweep", &Store::sweep, WithoutGil())
      .def("groups", &Store::groups, WithoutGil())
      .def("counters", &Store::counters, WithoutGil());
}

}  // namespace ctxmem::python
