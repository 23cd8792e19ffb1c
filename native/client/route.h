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
  rdma::FabricChoices fabric = {};  // What is not set here follows each node's settings.
};

// What all of a client's pools share.
struct ClientContext {
  explicit ClientContext(ClientSettings given) : settings(std::move(given)) {}

  // From now on, the NICs nearest to this GPU are preferred.
  void add_gpu(const rdma::Location& gpu);
  std::vector<rdma::Location> locations();

  const ClientSettings settings;
  ClientStats stats;
  // Devices stay open across reconnections, and with them the registrations.
  rdma::Ports ports{settings.rdma_devices};

 private:
  Mutex mutex_;
  std::vector<rdma::Location> gpus_ GUARDED_BY(mutex_);
  std::optional<rdma::Location> process_ GUARDED_BY(mutex_);
};

// The tested way to one node, valid until that node restarts. Unless the user has named a
// transport, it takes TCP for as long as no pair of RDMA ports works. Thread-safe once made.
class Route {
 public:
  // Tries the transports that the settings allow, best first. Throws Broken.
  Route(const Address& address, const std::string& host, ClientContext& context);

  // A full node refuses a `spare` connection sooner than one that a call needs.
  std::unique_ptr<Connection> open_connection(const Timeouts& timeouts, bool spare);
  // Whether the connection takes one of the best ways that work.
  bool is_best(const Connection& connection) const;
  // Looks for ports that have come or gone, and tries the links that would be an improvement.
  // Throws Broken if the node has failed.
  void improve();
  // Registers that memory with every NIC that this route is likely to use.
  void register_memory(Bytes memory);

  Transport transport() const { return transport_; }
  const wire::Welcome& welcome() const { return welcome_; }
  // Null unless a connection has mapped the node's arena.
  std::shared_ptr<MappedArena> arena() const { return arena_->find(); }
  // Names the transport, and says why no faster one is used.
  const std::string& explanation() const { return explanation_; }

 private:
  void try_shm(const Socket& greeted);
  void try_rdma();
  void update_links();
  void note_ports(const wire::Welcome& welcome);
  void note_transport();
  // Returns null, with the reason in `failure`, if the link does not work.
  std::unique_ptr<Connection> try_link(const Links::Pointer& link, const Timeouts& timeouts,
                                       bool spare, std::string& failure);
  std::unique_ptr<Connection> dial(const Address& address, const Links::Pointer& link,
                                   const Timeouts& timeouts, bool spare = false);

  Address address_;
  ClientContext& context_;
  const ClientSettings& settings_ = context_.settings;
  const Connection::Credentials credentials_;
  wire::Welcome welcome_;
  wire::FabricOptions fabric_;
  wire::Gid source_{};
  bool may_use_rdma_ = false;
  bool made_ = false;  // Until then, what happens goes into the explanation and not the log.
  std::atomic<Transport> transport_ = Transport::kTcp;
  const std::shared_ptr<ArenaSlot> arena_ = std::make_shared<ArenaSlot>();
  Links links_;
  std::string explanation_;

  Mutex mutex_;
  std::vector<wire::Port> node_ports_ GUARDED_BY(mutex_);  // from the latest WELCOME
  Steady::time_point next_greeting_ GUARDED_BY(mutex_);
  size_t most_node_ports_ GUARDED_BY(mutex_) = 0;
};

}  // namespace ctxmem
