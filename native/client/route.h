#pragma once

#include "client/lane.h"

namespace ctxmem {

struct ClientSettings {
  struct Endpoint {
    std::string host;
    uint16_t port;
  };
  std::vector<Endpoint> endpoints;
  Transport transport = Transport::kAuto;
  std::string token;
  Millis timeout{2000};
  std::vector<rdma::Wish> rdma_devices;
};

// Devices stay open across reconnections, and with them the registrations.
using OpenDevices = std::map<std::string, std::shared_ptr<rdma::Device>>;

// A proven way to one run of one node. Thread-safe once made.
class Route {
 public:
  // Tries the transports that the settings allow, best first. Throws Broken.
  Route(const Address& address, const ClientSettings& settings, OpenDevices& devices,
        ClientLedger& ledger);

  std::unique_ptr<Lane> open_lane(const Patience& patience);

  Transport transport() const { return transport_; }
  const wire::Welcome& welcome() const { return welcome_; }
  // The transport, and why it is no better one.
  const std::string& explanation() const { return explanation_; }

 private:
  struct Nic {
    std::shared_ptr<rdma::Device> device;
    rdma::Path path;
  };

  void try_shm();
  void try_rdma(const wire::Gid& source, OpenDevices& devices);
  std::unique_ptr<Lane> dial(const Address& address, const Nic* nic, const Patience& patience);

  Address address_;
  const ClientSettings& settings_;
  ClientLedger& ledger_;
  wire::Welcome welcome_;
  Transport transport_ = Transport::kTcp;
  std::vector<Nic> nics_;
  std::atomic<size_t> turn_ = 0;
  std::string explanation_;
};

}  // namespace ctxmem
