#include "store/store.h"
#include "bindings/bindings.h"
#include "wire/namespace.h"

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

// For tests: the time is the first element of an array, which another process may move forward.
Store::Clock manual_clock(const Vector<uint64_t>& now_ms) {
  return [now_ms] { return __atomic_load_n(now_ms.data(), __ATOMIC_RELAXED); };
}

bool is_recurrent(std::string_view space) {
  return wire::Namespace::decode_with_tenant(space).group.starts_with("recurrent");
}

// Calls work(space, keys) without the GIL.
template <typename Work>
auto with_keys(const nb::bytes& space, const KeyArray& keys, Work work) {
  const std::string name = string_of(space);
  const nb::gil_scoped_release released;
  return work(name, keys_of(keys));
}

nb::bytearray presence(Store& store, const nb::bytes& space, const KeyArray& keys,
                       Store::Query query) {
  return copy_of(with_keys(space, keys, [&](std::string_view name, Keys all) {
    std::vector<uint8_t> hits;
    for (const LookupOutcome outcome : store.presence(name, all, query)) {
      hits.push_back(is_hit(outcome) ? 1 : 0);
    }
    return hits;
  }));
}

size_t prefetch(Store& store, const nb::bytes& space, const KeyArray& keys) {
  return with_keys(space, keys,
                   [&](std::string_view name, Keys all) { return store.prefetch(name, all); });
}

void make_filter(BlockFilter* self, const std::optional<nb::bytes>& session,
                 const std::optional<nb::bytes>& salt,
                 const std::optional<std::vector<nb::bytes>>& spaces,
                 const std::optional<std::string>& tenant) {
  BlockFilter& filter = *new (self) BlockFilter{.tenant = tenant};
  if (session) filter.session = string_of(*session);
  if (salt) filter.salt = string_of(*salt);
  if (!spaces) return;
  filter.spaces.emplace();
  for (const nb::bytes& space : *spaces) filter.spaces->insert(string_of(space));
}

void bind_listings(nb::module_& module) {
  nb::class_<BlockFilter>(module, "BlockFilter")
      .def("__init__", make_filter, nb::arg("session").none(), nb::arg("salt").none(),
           nb::arg("spaces").none(), nb::arg("tenant").none());

  nb::class_<BlockTotals> totals(module, "BlockTotals");
  totals.def_ro("blocks", &BlockTotals::blocks)
      .def_ro("bytes", &BlockTotals::bytes)
      .def_ro("dram_blocks", &BlockTotals::dram_blocks);
  for (size_t tier = 0; tier < kTiers; ++tier) {
    totals.def_prop_ro((kTierNames[tier] + std::string("_blocks")).c_str(),
                       [tier](const BlockTotals& self) { return self.cold_blocks[tier]; });
  }

  nb::class_<Store::Group>(module, "Group")
      .def_prop_ro("space", [](const Store::Group& group) { return bytes_of(group.space); })
      .def_prop_ro("session", [](const Store::Group& group) { return bytes_of(group.session); })
      .def_prop_ro("id", [](const Store::Group& group) { return group.position.id; })
      .def_ro("totals", &Store::Group::totals);
}

nb::dict interests(Store& store) {
  const Interests all = [&] {
    const nb::gil_scoped_release released;
    return store.interests();
  }();
  nb::dict by_space;
  for (const auto& [space, one] : all)
    by_space[bytes_of(space)] = nb::make_tuple(one.asked, one.found, one.last_ms);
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
    list.append(nb::make_tuple(bytes_of(space), turn.time_ms, turn.end, turn.asked, turn.first,
                               turn.found, turn.late, turn.lost,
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
  nb::enum_<Store::Query>(module, "Query")
      .value("CHAIN", Store::Query::kChain)
      .value("PEEK", Store::Query::kPeek);
  nb::enum_<SessionAction>(module, "SessionAction", nb::is_arithmetic())
      .value("PIN", SessionAction::kPin)
      .value("PREFETCH", SessionAction::kPrefetch)
      .value("DEMOTE", SessionAction::kDemote)
      .value("RELEASE", SessionAction::kRelease)
      .value("TOOL_CALL", SessionAction::kToolCall)
      .value("PERSON", SessionAction::kPerson);
  bind_listings(module);
  module.attr("INDEX_BYTES_COLD") = ctxmem::Index::kBytesPerColdBlock;
  module.attr("INDEX_BYTES_DRAM") = ctxmem::Index::kBytesPerDramBlock;

  nb::class_<Store>(module, "Store")
      .def(
          "__init__",
          [](Store* self, size_t capacity, size_t max_blocks, bool prefetch,
             const std::string& policy, double ttl, uint64_t pin_quota, uint64_t max_name_bytes,
             int dram_fd, const std::optional<Vector<uint64_t>>& now_ms) {
            new (self) Store({.capacity = capacity,
                              .max_blocks = max_blocks,
                              .prefetch_on_lookup = prefetch,
                              .retention = {policy_of(policy), is_recurrent},
                              .ttl_ms = static_cast<uint64_t>(millis_of(ttl).count()),
                              .pin_quota = pin_quota,
                              .tenant_of = wire::Namespace::tenant_in,
                              .ghost_entries = kGhostEntries,
                              .max_name_bytes = max_name_bytes,
                              .dram_fd = dram_fd},
                             now_ms ? manual_clock(*now_ms) : steady_unix_clock());
          },
          nb::arg("capacity"), nb::arg("max_blocks"), nb::arg("prefetch"),
          nb::arg("policy") = "adaptive", nb::arg("ttl") = 0, nb::arg("pin_quota") = 0,
          nb::arg("max_name_bytes") = UINT64_MAX, nb::arg("dram_fd") = -1,
          nb::arg("now_ms") = nb::none(), WithoutGil())
      .def(
          "session_call",
          [](Store& store, const std::string& tenant, const std::string& session,
             SessionAction action, double seconds) {
            const SessionReply reply =
                store.session_call(session, action, millis_of(seconds).count(), tenant);
            return std::pair(reply.status == Status::kOk, reply.blocks);
          },
          WithoutGil())
      .def("unpin",
           [](Store& store, const std::optional<std::string>& tenant,
              const std::optional<nb::bytes>& session) {
             const auto name = session ? std::optional(string_of(*session)) : std::nullopt;
             const nb::gil_scoped_release released;
             store.unpin(tenant, name);
           })
      .def("allow", allow)
      .def("set_open", &Store::set_open, WithoutGil())
      .def("scan_page", scan_page)
      .def("presence", presence)
      .def("tenant_counters", &Store::tenant_counters, WithoutGil())
      .def("tier_usage", &Store::tier_usage, WithoutGil())
      .def("interests", interests)
      .def("turns", turns)
      .def("prefetch", prefetch)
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
      .def(
          "list_groups",
          [](Store& store, const BlockFilter& filter, std::pair<uint64_t, GroupId> after,
             size_t most) {
            Store::Listing listing = store.list(filter, {after.first, after.second}, most);
            return std::pair(std::move(listing.groups), listing.total);
          },
          WithoutGil())
      .def("totals", &Store::totals, WithoutGil())
      .def("recovery", &Store::recovery, nb::rv_policy::reference_internal)
      .def("tier_port", &Store::tier_port, nb::rv_policy::reference_internal)
      .def("counters", &Store::counters, WithoutGil());
}

}  // namespace ctxmem::python
