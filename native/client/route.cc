#include "client/route.h"

namespace ctxmem {

Route::Route(const Address& address, const ClientSettings& settings, OpenDevices& devices,
             ClientLedger& ledger)
    : address_(address), settings_(settings), ledger_(ledger) {
  Lane first(address, settings.token, {settings.timeout}, ledger);
  welcome_ = first.welcome();
  std::string passed_over;
  const auto attempt = [&](Transport transport, const std::string& name, auto try_it) {
    const bool automatic = settings.transport == Transport::kAuto;
    if (transport_ != Transport::kTcp || (!automatic && settings.transport != transport)) return;
    try {
      try_it();
      transport_ = transport;
      explanation_ = name;
    } catch (const Broken& error) {
      if (!automatic) throw Refusal(Refusal::kTransport, "no " + name + ": " + error.what());
      passed_over += "; no " + name + ": " + error.what();
    }
  };
  explanation_ = "tcp";
  attempt(Transport::kShm, "shm", [&] { try_shm(); });
  attempt(Transport::kRdma, "rdma",
          [&] { try_rdma(first.socket().local_address().ip(), devices); });
  for (const Nic& nic : nics_) explanation_.append(" ").append(nic.path.describe());
  if (settings.transport != Transport::kAuto) {
    explanation_ += ", as asked";
  } else {
    explanation_ +=
        transport_ == Transport::kShm ? ", since the node is on this host" : passed_over;
  }
}

void Route::try_shm() {
  const Address local = Address::local(welcome_.shm_socket);
  try {
    dial(local, nullptr, {settings_.timeout});
  } catch (const Refusal&) {
    throw;
  } catch (const Broken& error) {
    throw Broken(std::string("the node is not in this host's network namespace (") + error.what() +
                 ")");
  }
  address_ = local;
}

void Route::try_rdma(const wire::Gid& source, OpenDevices& devices) {
  const auto usable = rdma::usable_paths(rdma::discover_paths(), settings_.rdma_devices);
  if (usable.empty()) throw Broken("this host has no active RDMA port that the settings allow");
  if (!welcome_.rdma) throw Broken("the node has no RDMA");
  std::string last_error;
  for (const auto& rank : rdma::rank_paths(usable, source)) {
    for (const rdma::Path& path : rank) {
      try {
        auto& device = devices[path.device];
        if (!device) device = rdma::Device::open(path.device);
        const Nic nic{device, path};
        dial(address_, &nic, {settings_.timeout});
        nics_.push_back(nic);
      } catch (const Broken& error) {
        last_error = path.describe() + ": " + error.what();
      }
    }
    if (!nics_.empty()) return;
  }
  throw Broken(last_error);
}

std::unique_ptr<Lane> Route::open_lane(const Patience& patience) {
  return dial(address_, nics_.empty() ? nullptr : &nics_[turn_++ % nics_.size()], patience);
}

std::unique_ptr<Lane> Route::dial(const Address& address, const Nic* nic,
                                  const Patience& patience) {
  auto lane = std::make_unique<Lane>(address, settings_.token, patience, ledger_);
  if (lane->welcome().boot_id != welcome_.boot_id) throw Broken("the node has restarted");
  if (nic != nullptr) lane->switch_to_rdma(nic->device, nic->path);
  if (lane->transport() != Transport::kTcp) lane->prove_path();
  return lane;
}

}  // namespace ctxmem
