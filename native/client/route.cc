#include "client/route.h"

#include "wire/peer.h"

namespace ctxmem {
namespace {

// A node tells its ports only in a WELCOME. It is asked soon if one is known to be missing.
constexpr Millis kGreetingPauseWithoutPort{2000};
constexpr Millis kGreetingPause{60'000};

}  // namespace

void ClientContext::add_gpu(const rdma::Location& gpu) {
  const MutexLock lock(mutex_);
  if (std::ranges::count(gpus_, gpu) == 0) gpus_.push_back(gpu);
}

std::vector<rdma::Location> ClientContext::locations() {
  const MutexLock lock(mutex_);
  if (!gpus_.empty()) return gpus_;
  if (!process_) process_ = rdma::Location::of_this_process();
  return {*process_};
}

Route::Route(const Address& address, const std::string& host, ClientContext& context)
    : address_(address),
      context_(context),
      credentials_{settings_.token, settings_.tls.get(), host} {
  const ClientSettings& settings = context.settings;
  Connection first(address, credentials_, {settings.timeout}, context.stats,
                   wire::Purpose::kGreeting);
  welcome_ = first.welcome();
  if (!welcome_.reaches_blocks) {
    throw Refusal(Refusal::kDenied, "that token is an operator's; blocks need a tenant's");
  }
  source_ = first.socket().local_address().ip();
  note_ports(welcome_);
  fabric_ = settings.fabric.over(welcome_.fabric);
  // The first release cannot be told where to flush.
  fabric_.relaxed_ordering = fabric_.relaxed_ordering && welcome_.extended;
  std::string passed_over;
  const auto attempt = [&](Transport transport, const std::string& name, auto try_it) {
    const bool automatic = settings.transport == Transport::kAuto;
    if (transport_ != Transport::kTcp || (!automatic && settings.transport != transport)) return;
    try {
      try_it();
      transport_ = transport;
      explanation_ = name;
    } catch (const NodeFull&) {
      throw;  // The node may soon have room, so this is no reason to take a slower transport.
    } catch (const Broken& error) {
      if (!automatic) throw Refusal(Refusal::kTransport, "no " + name + ": " + error.what());
      passed_over += "; no " + name + ": " + error.what();
    }
  };
  explanation_ = "tcp";
  attempt(Transport::kShm, "shm", [&] { try_shm(first.socket()); });
  attempt(Transport::kRdma, "rdma", [&] { try_rdma(); });
  for (const auto& link : links_.preferred()) explanation_.append(" ").append(link->describe());
  if (settings.transport != Transport::kAuto) {
    explanation_ += ", as asked";
  } else {
    explanation_ +=
        transport_ == Transport::kShm ? ", since the node is on this host" : passed_over;
  }
  made_ = true;
}

void Route::try_shm(const Socket& greeted) {
  const Address local = Address::local(welcome_.shm_socket);
  try {
    // The first release's tickets are good for any process, so the ticket must not go to another
    // process that has taken the socket's name.
    const Socket unproven = Socket::connect(local, {settings_.timeout});
    if ((!settings_.token.empty() || settings_.tls) && !same_peer(greeted, unproven)) {
      throw Refusal(Refusal::kTransport,
                    "the Unix socket is not held by the process that answered");
    }
    dial(local, nullptr, {settings_.timeout});
  } catch (const Refusal&) {
    throw;
  } catch (const Broken& error) {
    throw Broken(std::string("the node is not in this host's network namespace (") + error.what() +
                 ")");
  }
  address_ = local;
}

void Route::try_rdma() {
  const bool has_port = !context_.ports.current()->usable.empty();
  may_use_rdma_ = welcome_.rdma;
  if (!has_port) throw Broken("this host has no active RDMA port that the settings allow");
  if (!welcome_.rdma) throw Broken("the node has no RDMA");
  update_links();
  // With TCP to fall back on, the remaining links can wait for improve().
  const auto give_up = settings_.transport == Transport::kAuto ? Steady::now() + settings_.timeout
                                                               : Steady::time_point::max();
  std::string failure = "the node has no active RDMA port of this host's kind";
  while (const auto link = links_.next(Steady::now() < give_up)) {
    if (try_link(link, {settings_.timeout}, false, failure)) return;
  }
  throw Broken(failure);
}

void Route::update_links() {
  const auto ports = context_.ports.current();
  const rdma::ClientLocality locality{source_, context_.locations()};
  const MutexLock lock(mutex_);
  const auto remote = welcome_.extended ? std::optional(node_ports_) : std::nullopt;
  links_.update(rank_pairs(ports->usable, remote, locality), *ports);
}

void Route::note_transport() {
  if (settings_.transport != Transport::kAuto) return;
  transport_ = links_.preferred().empty() ? Transport::kTcp : Transport::kRdma;
}

std::unique_ptr<Connection> Route::try_link(const Links::Pointer& link, const Timeouts& timeouts,
                                            bool spare, std::string& failure) {
  Journal& journal = context_.stats.journal;
  try {
    auto connection = dial(address_, link, timeouts, spare);
    if (links_.note_working(link) && made_) {
      journal.write(Journal::kInfo, "RDMA works over " + link->describe());
    }
    return connection;
  } catch (const Refusal& error) {
    if (!is_path_failure(error)) throw;
    failure = link->describe() + ": " + error.what();
    if (links_.note_failure(link))
      journal.write(Journal::kWarning, "RDMA has failed over " + failure);
    return nullptr;
  }
}

std::unique_ptr<Connection> Route::open_connection(const Timeouts& timeouts, bool spare) {
  if (!may_use_rdma_) return dial(address_, nullptr, timeouts, spare);
  const bool automatic = settings_.transport == Transport::kAuto;
  const bool had_link = transport_ == Transport::kRdma;
  const auto give_up = Steady::now() + timeouts.timeout;
  std::string failure = "no pair of RDMA ports works";
  std::unique_ptr<Connection> connection;
  while (!connection) {
    const auto link = links_.next(had_link && Steady::now() < give_up);
    if (!link) break;
    connection = try_link(link, timeouts, spare, failure);
  }
  note_transport();
  if (!connection && !automatic) throw Broken(failure);
  return connection ? std::move(connection) : dial(address_, nullptr, timeouts, spare);
}

bool Route::is_best(const Connection& connection) const {
  if (!connection.link()) return transport_ != Transport::kRdma;
  return connection.link()->preferred && connection.opened() >= links_.grown_at();
}

void Route::improve() {
  if (!may_use_rdma_) return;
  if (context_.ports.forget_closed_devices()) {
    for (const auto& region : AddressMap::instance().regions_in(0, UINTPTR_MAX)) {
      region->forget_closed_devices();
    }
  }
  bool greeting_due = false;
  {
    const MutexLock lock(mutex_);
    greeting_due = welcome_.extended && Steady::now() >= next_greeting_;
  }
  if (greeting_due && !context_.ports.current()->usable.empty()) {
    note_ports(Connection(address_, credentials_, {settings_.timeout}, context_.stats,
                          wire::Purpose::kGreeting)
                   .welcome());
  }
  update_links();
  std::string failure;
  // Trying stops at a failure, since that takes long and this thread has other work.
  for (auto link = links_.due(); link && try_link(link, {settings_.timeout}, true, failure);) {
    link = links_.due();
  }
  note_transport();
}

void Route::note_ports(const wire::Welcome& welcome) {
  const MutexLock lock(mutex_);
  node_ports_ = welcome.ports;
  most_node_ports_ = std::max(most_node_ports_, node_ports_.size());
  const bool whole = !node_ports_.empty() && node_ports_.size() == most_node_ports_;
  next_greeting_ = Steady::now() + (whole ? kGreetingPause : kGreetingPauseWithoutPort);
}

void Route::register_memory(Bytes memory) {
  const uintptr_t begin = address_of(memory.data());
  const auto regions = AddressMap::instance().regions_in(begin, begin + memory.size());
  for (const auto& link : links_.hopeful()) {
    for (const auto& region : regions) {
      std::string refusal;
      region->rkeys(link->device, rdma::ordering_of(fabric_), refusal);
      if (!refusal.empty()) context_.stats.journal.write(Journal::kWarning, refusal);
    }
  }
}

std::unique_ptr<Connection> Route::dial(const Address& address, const Links::Pointer& link,
                                        const Timeouts& timeouts, bool spare) {
  using wire::Purpose;
  const Purpose needed = settings_.diagnostic ? Purpose::kDiagnosis : Purpose::kMain;
  const bool local = address.family() == AF_UNIX;
  const Connection::Credentials ticket{welcome_.shm_ticket, nullptr, {}};
  auto connection = std::make_unique<Connection>(address, local ? ticket : credentials_, timeouts,
                                                 context_.stats, spare ? Purpose::kSpare : needed);
  if (connection->welcome().boot_id != welcome_.boot_id) throw Broken("the node has restarted");
  if (local && connection->welcome().shm_proof != welcome_.shm_proof) {
    throw Refusal(Refusal::kTransport, "another process poses as the node's Unix socket");
  }
  if (link) note_ports(connection->welcome());
  connection->use_arena(arena_);
  try {
    if (link) connection->switch_to_rdma(link, fabric_);
    if (connection->transport() != Transport::kTcp) connection->prove_path();
  } catch (const Refusal& refusal) {
    if (is_eviction(refusal)) throw NodeFull(refusal.what());
    throw;
  }
  return connection;
}

}  // namespace ctxmem
