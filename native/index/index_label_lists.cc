// The Index's list of each label's entries.
#include "index/index.h"

namespace ctxmem {

LabelLinks& Index::links_of(Node node) {
  return (node & kRunNode) != 0 ? runs_[node & ~kRunNode].links : expand(node).links;
}

void Index::link_after(LabelId label, Node earlier, Node node) {
  Names::LabelRecord& list = names.record(label);
  const Node later = std::exchange(earlier != 0 ? links_of(earlier).later : list.earliest, node);
  (later != 0 ? links_of(later).earlier : list.latest) = node;
  links_of(node) = {earlier, later};
}

void Index::unlink(LabelId label, Node node) {
  Names::LabelRecord& list = names.record(label);
  const auto [earlier, later] = links_of(node);
  (later != 0 ? links_of(later).earlier : list.latest) = earlier;
  (earlier != 0 ? links_of(earlier).later : list.earliest) = later;
}

// Of a cold run it gives the last member, which is the cheapest to take out.
EntryId Index::earliest_of(LabelId label) const {
  const Node node = names.record(label).earliest;
  return (node & kRunNode) != 0 ? runs_[node & ~kRunNode].last : node;
}

void Index::make_latest(EntryId id) {
  check(!entries_[id].has_location());
  const LabelId label = entries_[id].owner_;
  unlink(label, id);
  link_after(label, names.record(label).latest, id);
}

// Visited entries go to the end of the list, and so do new ones. An entry that gains or loses a
// location stays next to where it was. So the unvisited ones stay in front, and a count ends the
// walk.
Index::LabelWalk::LabelWalk(Index& index, LabelId label)
    : index_(index), hold_(index.names, label), left_(index.names.record(label).holders - 1) {
  ++index.names.record(label).walks;
}

std::vector<EntryId> Index::of_session(TenantId tenant, const std::string& session) const {
  std::vector<EntryId> ids;
  // Blocks without a session have the empty name, but are not a session.
  if (session.empty()) return ids;
  for (auto at = names.first_label(tenant, session);
       at != names.labels().end() && at->first.tenant == tenant &&
       at->first.label.session == session;
       ++at) {
    for (Node node = names.record(at->second).earliest; node != 0;) {
      if ((node & kRunNode) == 0) {
        ids.push_back(node);
        node = details(node).links.later;
        continue;
      }
      const ColdRun& run = runs_[node & ~kRunNode];
      ids.resize(ids.size() + run.members);
      EntryId member = run.last;
      for (size_t i = 1; i <= run.members; ++i) {
        ids[ids.size() - i] = std::exchange(member, EntryId{entries_[member].previous_});
      }
      node = run.links.later;
    }
  }
  return ids;
}

}  // namespace ctxmem
