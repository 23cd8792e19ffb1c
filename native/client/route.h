#pragma once

#include "client/connection.h"

namespace ctxmem {

struct ClientSettings {
  std::vector<wire::Endpoint> endpoints;
  Transport transport = Transport::kAuto;
  std::string token;
  std::shared_ptr<const TlsContext> tls;
  Millis timeout{2000};
  std::vector<rdma::PathFilter> rdma_devices;
  bool follow = true;  // also use the nodes that these name
};

// What all of a client's pools share.
struct ClientContext {
  explicit ClientContext(ClientSettings given) : settings(std::move(given)) {}
  // Devices stay open across reconnections, and with them the registrations.
  std::shared_ptr<rdma::Device> device(const std::string& name);

  const ClientSettings settings;
  ClientStats stats;

 private:
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<rdma::Device>> devices_;
};

// A proven way to one run of one node. Thread-safe once made.
class Route {
 public:
  // Tries the transports that the settings allow, best first. Throws Broken.
  Route(const Address& address, const std::string& host, ClientContext& context);

  std::unique_ptr<Connection> open_connection(const Timeouts& timeouts);

  Transport transport() const { return transport_; }
  const wire::Welcome& welcome() const { return welcome_; }
  // The transport, and why it is no better one.
  const std::string& explanation() const { return explanation_; }

 private:
  struct Nic {
    std::shared_ptr<rdma::Device> device;
    rdma::Path path;
  };

  void try_shm(const Socket& greeted);
  void try_rdma(const wire::Gid& source);
  std::unique_ptr<Connection> dial(const Address& address, const Nic* nic,
                                   const Timeouts& timeouts);

  Address address_;
  ClientContext& context_;
  const ClientSettings& settings_ = context_.settings;
  const Connection::Credentials credentials_;
  wire::Welcome welcome_;
  Transport transport_ = Transport::kTcp;
  const std::shared_ptr<ArenaSlot> arena_ = std::make_shared<ArenaSlot>();
  std::vector<Nic> nics_;
  std::atomic<size_t> turn_ = 0;
  std::string explanation_;
};

}  // namespace ctxmem
