#include "client/fleet.h"

#include <set>
#include <system_error>

namespace ctxmem {
namespace {

constexpr Millis kBuryPause{1000};

}  // namespace

Fleet::Fleet(ClientSettings settings) : commons_(std::move(settings)) {
  std::set<wire::Endpoint> seen;
  for (const wire::Endpoint& endpoint : commons_.settings.endpoints) {
    if (seen.insert(endpoint).second) add_link(endpoint);
  }
  given_ = links_.size();
  publish();
  follower_ = background_thread("ctxmem-fleet", [this] { follow(); });
}

Fleet::~Fleet() {
  {
    const Lock lock(mutex_);
    closing_ = true;
  }
  to_follow_.notify_all();
  follower_.join();
  for (const auto& link : links_) link->begin_closing();
}

void Fleet::add_link(const wire::Endpoint& endpoint) {
  links_.push_back(std::make_shared<Link>(endpoint, commons_, [this] {
    const Lock lock(mutex_);
    stale_ = true;
    to_follow_.notify_all();
  }));
}

std::shared_ptr<const Peers> Fleet::peers(Steady::time_point deadline) {
  Lock lock(mutex_);
  if (worth_waiting_ && !settled_) {
    const auto limit = std::min(deadline, Steady::now() + timeout());
    worth_waiting_ = published_.wait_until(lock, limit, [&] { return settled_; });
  }
  return peers_;
}

std::optional<Fleet::Failure> Fleet::first_failure() {
  Lock lock(mutex_);
  published_.wait(lock, [&] { return settled_; });
  return failure_;
}

void Fleet::follow() {
  const auto woken = [&] { return stale_ || closing_; };
  for (Lock lock(mutex_);; lock.lock()) {
    if (retired_.empty()) {
      to_follow_.wait(lock, woken);
    } else {
      to_follow_.wait_for(lock, kBuryPause, woken);
    }
    if (closing_) return;
    stale_ = false;
    lock.unlock();
    try {
      if (commons_.settings.follow) adopt_members();
    } catch (const std::system_error& error) {
      ledger().journal.write(Journal::kWarning,
                             std::string("going without a node: ") + error.what());
    }
    publish();
    std::erase_if(retired_, [](const auto& link) { return link.use_count() == 1; });
  }
}

// A node that has lost etcd still names itself, so it stays for as long as it answers.
void Fleet::adopt_members() {
  std::set<wire::Endpoint> members;
  std::set<wire::Endpoint> linked;
  bool any_up = false;
  for (const auto& link : links_) {
    const Link::View view = link->view();
    linked.insert({link->endpoint(), view.members.self});
    any_up = any_up || view.up;
    if (view.up) members.insert(view.members.all.begin(), view.members.all.end());
  }
  if (!any_up) return;
  for (auto link = links_.begin() + static_cast<ptrdiff_t>(given_); link != links_.end();) {
    if (members.contains((*link)->endpoint())) {
      ++link;
      continue;
    }
    (*link)->begin_closing();
    retired_.push_back(*link);
    link = links_.erase(link);
  }
  for (const wire::Endpoint& member : members) {
    if (!linked.contains(member) && links_.size() < given_ + wire::kMaxMembers) add_link(member);
  }
}

void Fleet::publish() {
  auto peers = std::make_shared<Peers>();
  std::set<uint64_t> boots;  // one node may have two names
  std::set<wire::Endpoint> backings;
  std::set<Transport> transports;
  Failure failure;
  bool all_tried = true;
  size_t lanes = 0;
  for (const auto& link : links_) {
    const Link::View view = link->view();
    all_tried = all_tried && view.tried;
    if (view.up && !boots.insert(view.boot_id).second) continue;
    const wire::Endpoint& self = view.members.self;
    peers->push_back({link, self.host.empty() ? link->endpoint() : self, view.members.backing});
    if (view.up) {
      peers->back().others_absent = view.members.absent > 0;
      backings.insert(view.members.backing);
      transports.insert(view.transport);
      lanes = std::max(lanes, view.lanes);
    } else {
      failure.reason += (failure.reason.empty() ? "" : "; ") + view.failure;
      failure.denied = failure.denied || view.denied;
    }
  }
  for (Peer& peer : *peers) {
    peer.behind = backings.contains(peer.name) || backings.contains(peer.link->endpoint());
    peer.link->set_dispensable(boots.size() > (peer.link->view().up ? 1U : 0U));
  }
  if (transports.size() > 1) transports.erase(Transport::kRdma);
  if (!boots.empty()) {
    transport_ = *transports.rbegin();
    lanes_ = lanes;
  }

  const Lock lock(mutex_);
  peers_ = std::move(peers);
  // If a link has changed meanwhile, it may have named members that have no link yet.
  if (settled_ || !all_tried || stale_) return;
  settled_ = true;
  if (boots.empty()) {
    failure_ = failure;
  } else if (!failure.reason.empty()) {
    ledger().journal.write(Journal::kWarning, "going on without " + failure.reason);
  }
  published_.notify_all();
}

// Each request goes out before any reply is awaited, and each node's timeout runs from its own.
void detail::ask_from(std::span<const Peer> peers, size_t at, ConstBytes request,
                      Steady::time_point deadline,
                      const std::function<void(size_t, Lane&)>& receive) {
  if (at == peers.size()) return;
  bool others_asked = false;
  peers[at].link->with_lane(deadline, [&](Lane& lane) {
    Socket& socket = lane.socket();
    socket.send(request);
    if (at + 1 < peers.size()) {
      const auto sent = Steady::now();
      others_asked = true;
      ask_from(peers, at + 1, request, deadline, receive);
      Millis& timeout = socket.timeouts.timeout;
      timeout = std::max(timeout / 16, timeout - std::chrono::floor<Millis>(Steady::now() - sent));
    }
    socket.linger(Socket::kForReply);
    receive(at, lane);
  });
  if (!others_asked) ask_from(peers, at + 1, request, deadline, receive);
}

}  // namespace ctxmem
