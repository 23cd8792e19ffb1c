#pragma once

#include <list>
#include <thread>

#include "server/connection_table.h"

namespace ctxmem {

// The data plane: listeners, connections and the workers that serve them.
//
// An idle connection costs no thread. One worker for each core sleeps in epoll, and the one that
// wakes serves that connection with blocking calls. The last free worker first starts another, so a
// slow client or a slow tier delays nobody else. Workers beyond the cores retire when idle. Only
// starting and retiring a worker take the server's lock.
class Server {
 public:
  struct Settings {
    std::string host;
    uint16_t port = 0;
    size_t max_connections = 4096;
    Millis stall_timeout{10'000};
  };

  // Binds the port, or throws std::system_error or Broken. Nothing is served before start().
  Server(Store& store, const Settings& settings);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server() { stop(); }

  // Throws Refusal if it cannot. It must come before start().
  void enable_rdma(const std::vector<rdma::PathFilter>& filters,
                   const wire::FabricOptions& options);
  // Describes the RDMA ports that work now.
  std::string rdma_ports() const { return services_.nics ? services_.nics->describe() : ""; }
  void start(uint16_t control_port, uint16_t metrics_port);
  // Ends every connection, and returns when no request is running.
  void stop();

  // These four also work while it serves.
  void set_dram_readers(std::set<std::string> tenants) {
    services_.dram_readers.set(std::move(tenants));
  }
  void set_tls(std::shared_ptr<const TlsContext> context) { services_.tls.set(std::move(context)); }
  void set_members(wire::Members members) { services_.members.set(std::move(members)); }
  void restrict_to(const std::map<std::string, Grant>& by_digest);
  // Ends the connections whose token is revoked, or that have not greeted within stall_timeout.
  void close_unauthorized();

  // Whether a worker wakes and reaches the store within `timeout`, as it must for a request.
  bool check_liveness(Millis timeout);

  std::vector<std::string> replicated_spaces() const { return services_.replicated.all(); }
  const auto& latencies() const { return services_.latencies; }
  uint16_t port() const { return tcp_.local_address().port(); }
  Store::Counters counters();
  Journal& journal() { return services_.journal; }

 private:
  using Worker = std::list<std::thread>::iterator;

  void start_worker() REQUIRES(mutex_);
  void work(Worker self);
  bool retire(Worker self);
  void handle(void* source);
  void answer_liveness_check();
  void accept_from(Socket& listener);
  // An event of `fd` wakes one worker, which is given `source`.
  void watch(int fd, void* source, int operation) const;

  Settings settings_;
  Services services_;
  Socket tcp_;
  Socket local_;
  Fd epoll_;
  Fd stop_signal_;
  Fd liveness_signal_;
  const size_t cores_ = usable_cores();

  ConnectionTable connections_{services_, settings_.max_connections};

  Mutex mutex_;
  std::list<std::thread> workers_ GUARDED_BY(mutex_);
  std::thread retired_ GUARDED_BY(mutex_);  // Each worker that retires joins the one before.
  std::atomic<size_t> free_workers_ = 0;
  std::atomic<bool> stopping_ = false;  // Once it is set, no worker starts or retires.

  // The liveness check has a lock of its own, since the server's may be the one that is stuck.
  Mutex liveness_mutex_;
  CondVar liveness_answered_;
  uint64_t liveness_answers_ GUARDED_BY(liveness_mutex_) = 0;
};

}  // namespace ctxmem
