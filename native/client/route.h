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
  bool follow = true;       // whether to use the other members of their cluster too
  bool diagnostic = false;  // whether to use the connections that nodes keep for operators
  size_t read_ahead_bytes = 0;
};

// What all of a client's pools share.
struct ClientContext {
  explicit ClientContext(ClientSettings given) : settings(std::move(given)) {}
  // Devices stay open across reconnections, and with them the registrations.
  std::shared_ptr<rdma::Device> device(const std::string& name);

  const ClientSettings settings;
  ClientStats stats;

 private:
  Mutex mutex_;
  std::map<std::string, std::shared_ptr<rdma::Device>> devices_ GUARDED_BY(mutex_);
};

// The tested transport to one node, valid until that node restarts. Thread-safe once made.
class Route {
 public:
  // Tries the transports that the settings allow, best first. Throws Broken.
  Route(const Address& address, const std::string& host, ClientContext& context);

  // A full node refuses a `spare` connection sooner than one that a call needs.
  std::unique_ptr<Connection> open_connection(const Timeouts& timeouts, bool spare);

  Transport transport() const { return transport_; }
  const wire::Welcome& welcome() const { return welcome_; }
  // Names the transport, and says why no faster one is used.
  const std::string& explanation() const { return explanation_; }

 private:
  struct Nic {
    std::shared_ptr<rdma::Device> device;
    rdma::Path path;
  };

  void try_shm(const Socket& greeted);
  void try_rdma(const wire::Gid& source);
  std::unique_ptr<Connection> dial(const Address& address, const Nic* nic, const Timeouts& timeouts,
                                   bool spare = false);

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
