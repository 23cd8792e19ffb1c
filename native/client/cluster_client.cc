#include "client/cluster_client.h"

#include <set>
#include <system_error>

namespace ctxmem {
namespace {

constexpr Millis kCleanupPause{1000};

}  // namespace

ClusterClient::ClusterClient(ClientSettings settings) : context_(std::move(settings)) {
  std::set<wire::Endpoint> seen;
  for (const wire::Endpoint& endpoint : context_.settings.endpoints) {
    if (seen.insert(endpoint).second) add_pool(endpoint);
  }
  given_ = pools_.size();
  publish();
  membership_thread_ = background_thread("ctxmem-cluster", [this] { track_membership(); });
}

ClusterClient::~ClusterClient() {
  {
    const MutexLock lock(mutex_);
    closing_ = true;
  }
  membership_changed_.notify_all();
  membership_thread_.join();
  for (const auto& pool : pools_) pool->begin_closing();
}

void ClusterClient::add_pool(const wire::Endpoint& endpoint) {
  pools_.push_back(std::make_shared<ConnectionPool>(endpoint, context_, [this] {
    const MutexLock lock(mutex_);
    stale_ = true;
    membership_changed_.notify_all();
  }));
}

std::shared_ptr<const Peers> ClusterClient::peers(Steady::time_point deadline) {
  const MutexLock lock(mutex_);
  if (worth_waiting_ && !settled_) {
    const auto limit = std::min(deadline, Steady::now() + timeout());
    while (!settled_ && published_.wait_until(mutex_, limit)) {
    }
    worth_waiting_ = settled_;
  }
  return peers_;
}

std::optional<ClusterClient::Failure> ClusterClient::first_failure() {
  const MutexLock lock(mutex_);
  while (!settled_) published_.wait(mutex_);
  return failure_;
}

void ClusterClient::track_membership() {
  for (;;) {
    {
      const auto until =
          retired_.empty() ? Steady::time_point::max() : Steady::now() + kCleanupPause;
      const MutexLock lock(mutex_);
      while (!stale_ && !closing_ && membership_changed_.wait_until(mutex_, until)) {
      }
      if (closing_) return;
      stale_ = false;
    }
    try {
      if (context_.settings.follow) adopt_members();
    } catch (const std::system_error& error) {
      stats().journal.write(Journal::kWarning,
                            std::string("going without a node: ") + error.what());
    }
    publish();
    std::erase_if(retired_, [](const auto& pool) { return pool.use_count() == 1; });
  }
}

// A node that has lost etcd still lists itself as a member, so its pool stays for as long as it
// answers.
void ClusterClient::adopt_members() {
  std::set<wire::Endpoint> members;
  std::set<wire::Endpoint> known;
  bool any_up = false;
  for (const auto& pool : pools_) {
    const ConnectionPool::View view = pool->view();
    known.insert({pool->endpoint(), view.members.self});
    any_up = any_up || view.up;
    if (view.up) members.insert(view.members.all.begin(), view.members.all.end());
  }
  if (!any_up) return;
  for (auto pool = pools_.begin() + static_cast<ptrdiff_t>(given_); pool != pools_.end();) {
    if (members.contains((*pool)->endpoint())) {
      ++pool;
      continue;
    }
    (*pool)->begin_closing();
    retired_.push_back(*pool);
    pool = pools_.erase(pool);
  }
  for (const wire::Endpoint& member : members) {
    if (!known.contains(member) && pools_.size() < given_ + wire::kMaxMembers) add_pool(member);
  }
}

void ClusterClient::publish() {
  auto peers = std::make_shared<Peers>();
  std::set<uint64_t> boots;  // one node may have two names
  std::set<wire::Endpoint> backings;
  std::set<Transport> transports;
  Failure failure;
  bool all_tried = true;
  size_t connections = 0;
  for (const auto& pool : pools_) {
    const ConnectionPool::View view = pool->view();
    all_tried = all_tried && view.tried;
    if (view.up && !boots.insert(view.boot_id).second) continue;
    const wire::Endpoint& self = view.members.self;
    peers->push_back({pool, self.host.empty() ? pool->endpoint() : self, view.members.backing});
    peers->back().name_hash = hash_text(peers->back().name.text());
    if (view.up) {
      peers->back().id = view.boot_id;
      peers->back().first_release = !view.extended;
      peers->back().others_absent = view.members.absent > 0;
      backings.insert(view.members.backing);
      transports.insert(view.transport);
      connections = std::max(connections, view.connections);
    } else {
      failure.reason += (failure.reason.empty() ? "" : "; ") + view.failure;
      failure.denied = failure.denied || view.denied;
    }
  }
  for (Peer& peer : *peers) {
    peer.behind = backings.contains(peer.name) || backings.contains(peer.pool->endpoint());
    peer.pool->set_dispensable(boots.size() > (peer.pool->view().up ? 1U : 0U));
  }
  if (transports.size() > 1) transports.erase(Transport::kRdma);
  if (!boots.empty()) {
    transport_ = *transports.rbegin();
    connections_ = connections;
  }

  const MutexLock lock(mutex_);
  peers_ = std::move(peers);
  // If a pool has changed meanwhile, it may have named members that have no pool yet.
  if (settled_ || !all_tried || stale_) return;
  settled_ = true;
  if (boots.empty()) {
    failure_ = failure;
  } else if (!failure.reason.empty()) {
    stats().journal.write(Journal::kWarning, "going on without " + failure.reason);
  }
  published_.notify_all();
}

// Every request is sent before any reply is awaited. Each node's timeout runs from when its own
// request was sent.
void detail::ask_from(std::span<const Peer> peers, size_t at, ConstBytes request,
                      Steady::time_point deadline,
                      const std::function<void(size_t, Connection&)>& receive) {
  if (at == peers.size()) return;
  bool others_asked = false;
  peers[at].pool->with_connection(deadline, [&](Connection& connection) {
    wire::Header header{};
    std::memcpy(&header, request.data(), sizeof header);
    if (header.type >= wire::Type::kResolve && !connection.welcome().extended) return;
    Socket& socket = connection.socket();
    connection.send(request);
    if (at + 1 < peers.size() && !others_asked) {
      const auto sent = Steady::now();
      others_asked = true;
      ask_from(peers, at + 1, request, deadline, receive);
      Millis& timeout = socket.timeouts.timeout;
      timeout = std::max(timeout / 16, timeout - std::chrono::floor<Millis>(Steady::now() - sent));
    }
    socket.spin_for_input(Socket::kForReply);
    receive(at, connection);
  });
  if (!others_asked) ask_from(peers, at + 1, request, deadline, receive);
}

}  // namespace ctxmem
