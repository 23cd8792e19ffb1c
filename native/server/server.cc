#include "server/server.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <system_error>

namespace ctxmem {
namespace {

constexpr int kRetireAfterMs = 10'000;
constexpr size_t kMaxConnectionsPerClient = 16;

wire::Welcome new_identity() {
  wire::Welcome welcome;
  welcome.boot_id = random_u64();
  welcome.shm_socket = "ctxmem-" + std::to_string(welcome.boot_id);
  return welcome;
}

}  // namespace

Server::Server(Store& store, const Settings& settings)
    : settings_(settings),
      services_(store, new_identity()),
      tcp_(Socket::listen(Address::resolve(settings.host, settings.port).front())),
      local_(Socket::listen(Address::local(services_.welcome.shm_socket))),
      epoll_(epoll_create1(EPOLL_CLOEXEC)),
      stop_signal_(eventfd(0, EFD_CLOEXEC)),
      liveness_signal_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  epoll_event event{EPOLLIN, {.fd = stop_signal_.get()}};
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, stop_signal_.get(), &event) != 0) throw_errno("epoll");
}

std::string Server::enable_rdma(const std::vector<rdma::PathFilter>& filters) {
  services_.nics = std::make_unique<rdma::Nics>(services_.store.memory(), filters);
  services_.welcome.rdma = true;
  return services_.nics->describe();
}

void Server::start(uint16_t control_port, uint16_t metrics_port) {
  services_.welcome.control_port = control_port;
  services_.welcome.metrics_port = metrics_port;
  services_.welcome.connections =
      static_cast<uint16_t>(std::min(kMaxConnectionsPerClient, 2 * cores_));
  watch(tcp_.fd(), EPOLL_CTL_ADD);
  watch(local_.fd(), EPOLL_CTL_ADD);
  watch(liveness_signal_.get(), EPOLL_CTL_ADD);
  const std::lock_guard lock(mutex_);
  while (workers_.size() < cores_) start_worker();
}

void Server::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;  // from here on, the list of workers stays as it is
    for (const auto& open : connections_) open.second->socket().interrupt();
  }
  tcp_.interrupt();
  local_.interrupt();
  eventfd_write(stop_signal_.get(), 1);
  for (std::thread& worker : workers_) {
    if (worker.joinable()) worker.join();
  }
  if (retired_.joinable()) retired_.join();
  const std::lock_guard lock(mutex_);
  connections_.clear();
}

void Server::restrict_to(const std::map<std::string, Grant>& by_digest) {
  std::set<std::string> tenants;
  for (const auto& [digest, grant] : by_digest) tenants.insert(grant.tenant);
  services_.files.set_tenants(tenants.size());
  services_.authenticator.restrict_to(by_digest);
  close_unauthorized();
}

void Server::close_unauthorized() {
  const auto overdue = Steady::now() - settings_.stall_timeout;
  const std::lock_guard lock(mutex_);
  for (const auto& open : connections_) {
    if (open.second->unauthorized_since(overdue)) open.second->socket().interrupt();
  }
}

// One shot: until it is watched again, the descriptor belongs to the worker that it woke.
void Server::watch(int fd, int operation) const {
  epoll_event event{EPOLLIN | EPOLLONESHOT, {.fd = fd}};
  if (epoll_ctl(epoll_.get(), operation, fd, &event) != 0) throw_errno("epoll");
}

// Called with the lock.
void Server::start_worker() {
  const auto self = workers_.emplace(workers_.end());
  try {
    *self = std::thread([this, self] { work(self); });
    ++free_workers_;
  } catch (const std::system_error& error) {
    workers_.erase(self);
    journal().write(Journal::kWarning, std::string("cannot start a worker: ") + error.what());
  }
}

void Server::work(Worker self) {
  become_background_thread("ctxmem-worker");
  for (;;) {
    epoll_event event{};
    const int ready = epoll_wait(epoll_.get(), &event, 1, kRetireAfterMs);
    std::unique_lock lock(mutex_);
    if (stopping_) return;
    if (ready == 0 && free_workers_ > cores_) {
      --free_workers_;
      std::thread earlier = std::exchange(retired_, std::move(*self));
      workers_.erase(self);
      lock.unlock();
      if (earlier.joinable()) earlier.join();
      return;
    }
    if (ready <= 0) continue;
    if (--free_workers_ == 0) start_worker();
    lock.unlock();
    handle(event.data.fd);
    lock.lock();
    ++free_workers_;
  }
}

void Server::handle(int fd) {
  if (fd == tcp_.fd()) return accept_from(tcp_);
  if (fd == local_.fd()) return accept_from(local_);
  if (fd == liveness_signal_.get()) return answer_liveness_check();
  std::unique_lock lock(mutex_);
  const auto open = connections_.find(fd);
  lock.unlock();
  const bool stays = open->second->serve();
  lock.lock();
  if (stays) return watch(fd, EPOLL_CTL_MOD);
  const auto closed = connections_.extract(open);
  lock.unlock();  // unmapping a client's memory takes a while
}

bool Server::check_liveness(Millis timeout) {
  std::unique_lock lock(liveness_mutex_);
  const uint64_t before = liveness_answers_;
  eventfd_write(liveness_signal_.get(), 1);
  return liveness_answered_.wait_for(lock, timeout, [&] { return liveness_answers_ > before; });
}

void Server::answer_liveness_check() {
  eventfd_t asked = 0;
  eventfd_read(liveness_signal_.get(), &asked);
  services_.store.ping();
  {
    const std::lock_guard lock(liveness_mutex_);
    ++liveness_answers_;
  }
  liveness_answered_.notify_all();
  watch(liveness_signal_.get(), EPOLL_CTL_MOD);
}

void Server::accept_from(const Socket& listener) {
  try {
    while (std::optional<Socket> socket = listener.accept()) {
      const std::lock_guard lock(mutex_);
      if (stopping_) return;
      if (connections_.size() >= settings_.max_connections) {
        const Refusal refusal(Refusal::kLimit, "the node has reached max_connections");
        ++services_.refusals;
        journal().write(Journal::kWarning, refusal.what());
        wire::send_refusal(*socket, refusal);
        continue;
      }
      const int fd = socket->fd();
      socket->timeouts.timeout = settings_.stall_timeout;
      watch(fd, EPOLL_CTL_ADD);
      connections_[fd] = std::make_unique<ServerConnection>(std::move(*socket), services_);
    }
  } catch (const std::system_error& error) {
    // Out of descriptors. The listener stays readable, so without a pause this would spin.
    journal().write(Journal::kWarning, error.what());
    std::this_thread::sleep_for(Millis(100));
  }
  watch(listener.fd(), EPOLL_CTL_MOD);
}

Store::Counters Server::counters() {
  const std::lock_guard lock(mutex_);
  Store::Counters counters{{"connections", connections_.size()},
                           {"workers", workers_.size()},
                           {"protocol_errors_total", services_.refusals},
                           {"denied_clients_total", services_.denials},
                           {"stalled_clients_total", services_.stalls},
                           {"get_mapped_bytes_total", services_.mapped_bytes}};
  if (services_.nics) {
    counters["rdma_work_requests_total"] = services_.nics->counters().requests;
    counters["rdma_doorbells_total"] = services_.nics->counters().doorbells;
    counters["rdma_bytes_total"] = services_.nics->counters().bytes;
  }
  return counters;
}

}  // namespace ctxmem
