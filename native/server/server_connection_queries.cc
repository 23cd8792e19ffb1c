// The requests that ask where blocks are, or would go.
#include "server/server_connection.h"

namespace ctxmem {

// Returns false if the frame is of another kind.
bool ServerConnection::answer_query(const wire::Frame& frame) {
  using wire::Type;
  Store& store = services_.store;
  const auto reply = [&](const auto& message) {
    ++services_.searches;
    wire::send(socket_, message);
    return true;
  };
  switch (frame.type) {
    case Type::kLookup: {
      const Latency::Timer timer(services_.latencies.lookup);
      const auto query = checked<wire::Lookup>(frame, wire::kMaxLookupKeys);
      const auto count = static_cast<uint32_t>(store.lookup(query.space, query.keys));
      return reply(wire::Prefix{count});
    }
    case Type::kSeek: {
      const Latency::Timer timer(services_.latencies.lookup);
      const auto query = checked<wire::Seek>(frame, wire::kMaxLookupKeys);
      const auto kind = query.prefix ? Store::Query::kChain : Store::Query::kEach;
      return reply(wire::LookupOutcomes{store.presence(query.space, query.keys, kind)});
    }
    case Type::kExists: {
      const Latency::Timer timer(services_.latencies.lookup);
      const auto query = checked<wire::Exists>(frame, wire::kMaxLookupKeys);
      return reply(wire::Presence{store.exists(query.space, query.keys)});
    }
    case Type::kPeek: {
      const auto query = checked<wire::Peek>(frame, wire::kMaxLookupKeys);
      return reply(wire::Presence{store.peek(query.space, query.keys)});
    }
    case Type::kPlace: {
      const auto query = checked<wire::Place>(frame, wire::kMaxLookupKeys);
      return reply(wire::PlacementInfo{store.placement_info(query.space, query.keys)});
    }
    case Type::kFind: {
      const auto query = checked<wire::Find>(frame, wire::kMaxLookupKeys);
      require(!query.keys.empty() && query.intent <= Intent::kPrefetch, Refusal::kMalformed,
              "a search has no keys, or its intent is unknown");
      std::optional<Latency::Timer> timer;
      if (query.intent == Intent::kUse) timer.emplace(services_.latencies.lookup);
      return reply(wire::Found{store.find(query.space, query.keys, query.intent)});
    }
    case Type::kResolve: {
      const auto query = checked<wire::Resolve>(frame, kMaxMarks);
      require(query.tips.size() <= query.marks.size(), Refusal::kLimit, "more tips than marks");
      brief_ = false;  // The client's next request goes to another node, so polling would be waste.
      return reply(wire::Holders{services_.directory.resolve(
          query.space, wire::Namespace::tenant_in(query.space), query.marks, query.tips)});
    }
    case Type::kAdvertise: {
      const auto query = checked<wire::Advertise>(frame, kMaxMarks);
      services_.directory.advertise(query.space, wire::Namespace::tenant_in(query.space),
                                    query.marks, query.nodes);
      return reply(wire::Done{});
    }
    case Type::kListSpaces:
      return reply(spaces_of(frame.as<wire::ListSpaces>()));
    default:
      return false;
  }
}

wire::Spaces ServerConnection::spaces_of(const wire::ListSpaces& request) {
  const bool for_other = principal_->role == Grant::Role::kNode;
  const std::string& tenant = for_other ? request.tenant : principal_->tenant;
  return model_spaces(services_.store, request.model, tenant);
}

wire::Spaces model_spaces(Store& store, std::string_view model, std::string_view tenant) {
  wire::Spaces reply;
  for (const auto& [space, totals] : store.tier_port().spaces()) {
    if (totals.blocks == 0 || wire::Namespace::tenant_in(space) != tenant) continue;
    wire::Namespace decoded = wire::Namespace::decode_with_tenant(space);
    if (decoded.matches_model(model)) reply.spaces.push_back(std::move(decoded));
    if (reply.spaces.size() == wire::Spaces::kMost) break;
  }
  return reply;
}

}  // namespace ctxmem
