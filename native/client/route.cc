#include "client/route.h"

#include "wire/peer.h"

namespace ctxmem {

std::shared_ptr<rdma::Device> ClientContext::device(const std::string& name) {
  const MutexLock lock(mutex_);
  auto& device = devices_[name];
  if (!device) device = rdma::Device::open(name);
  return device;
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
  attempt(Transport::kRdma, "rdma", [&] { try_rdma(first.socket().local_address().ip()); });
  for (const Nic& nic : nics_) explanation_.append(" ").append(nic.path.describe());
  if (settings.transport != Transport::kAuto) {
    explanation_ += ", as asked";
  } else {
    explanation_ +=
        transport_ == Transport::kShm ? ", since the node is on this host" : passed_over;
  }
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

void Route::try_rdma(const wire::Gid& source) {
  const auto usable = rdma::usable_paths(rdma::discover_paths(), settings_.rdma_devices);
  if (usable.empty()) throw Broken("this host has no active RDMA port that the settings allow");
  if (!welcome_.rdma) throw Broken("the node has no RDMA");
  std::string last_error;
  for (const auto& rank : rdma::rank_paths(usable, source)) {
    for (const rdma::Path& path : rank) {
      try {
        const Nic nic{context_.device(path.device), path};
        dial(address_, &nic, {settings_.timeout});
        nics_.push_back(nic);
      } catch (const NodeFull&) {
        throw;
      } catch (const Broken& error) {
        last_error = path.describe() + ": " + error.what();
      }
    }
    if (!nics_.empty()) return;
  }
  throw Broken(last_error);
}

std::unique_ptr<Connection> Route::open_connection(const Timeouts& timeouts, bool spare) {
  return dial(address_, nics_.empty() ? nullptr : &nics_[turn_++ % nics_.size()], timeouts, spare);
}

std::unique_ptr<Connection> Route::dial(const Address& address, const Nic* nic,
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
  connection->use_arena(arena_);
  try {
    if (nic != nullptr) connection->switch_to_rdma(nic->device, nic->path);
    if (connection->transport() != Transport::kTcp) connection->prove_path();
  } catch (const Refusal& refusal) {
    if (is_eviction(refusal)) throw NodeFull(refusal.what());
    throw;
  }
  return connection;
}

}  // namespace ctxmem
