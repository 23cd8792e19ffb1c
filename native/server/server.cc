#include "server/server.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <system_error>

namespace ctxmem {
namespace {

constexpr int kRetireAfterMs = 10'000;
constexpr size_t kMaxConnectionsPerClient = 16;
constexpr Millis kAcceptPause{5};

wire::Welcome new_identity() {
  wire::Welcome welcome;
  welcome.boot_id = random_u64();
  welcome.shm_socket = "ctxmem-" + std::to_string(welcome.boot_id);
  welcome.extended = true;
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
  epoll_event event{EPOLLIN, {.ptr = &stop_signal_}};
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, stop_signal_.get(), &event) != 0) throw_errno("epoll");
}

void Server::enable_rdma(const std::vector<rdma::PathFilter>& filters,
                         const wire::FabricOptions& options) {
  services_.nics =
      std::make_unique<rdma::Nics>(services_.store.memory(), filters, options, journal());
  services_.welcome.rdma = true;
  services_.welcome.fabric = options;
}

void Server::start(uint16_t control_port, uint16_t metrics_port) {
  services_.welcome.control_port = control_port;
  services_.welcome.metrics_port = metrics_port;
  services_.welcome.connections =
      static_cast<uint16_t>(std::min(kMaxConnectionsPerClient, 2 * cores_));
  watch(tcp_.fd(), &tcp_, EPOLL_CTL_ADD);
  watch(local_.fd(), &local_, EPOLL_CTL_ADD);
  watch(liveness_signal_.get(), &liveness_signal_, EPOLL_CTL_ADD);
  const MutexLock lock(mutex_);
  for (size_t i = 0; i < cores_; ++i) start_worker();
}

void Server::stop() {
  std::list<std::thread> threads;
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
    threads.swap(workers_);
    threads.push_back(std::move(retired_));
  }
  connections_.close();
  tcp_.interrupt();
  local_.interrupt();
  eventfd_write(stop_signal_.get(), 1);
  for (std::thread& thread : threads) {
    if (thread.joinable()) thread.join();
  }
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
  connections_.interrupt_unauthorized(Steady::now() - settings_.stall_timeout);
}

// Until it is watched again, the descriptor belongs to the worker that it woke.
void Server::watch(int fd, void* source, int operation) const {
  epoll_event event{EPOLLIN | EPOLLONESHOT, {.ptr = source}};
  if (epoll_ctl(epoll_.get(), operation, fd, &event) != 0) throw_errno("epoll");
}

void Server::start_worker() {
  if (stopping_) return;
  const auto self = workers_.emplace(workers_.end());
  ++free_workers_;
  try {
    *self = std::thread([this, self] { work(self); });
  } catch (const std::system_error& error) {
    --free_workers_;
    workers_.erase(self);
    journal().write(Journal::kWarning, std::string("cannot start a worker: ") + error.what());
  }
}

void Server::work(Worker self) {
  become_background_thread("ctxmem-worker");
  preempt_on_wakeup();
  for (;;) {
    epoll_event event{};
    const int ready = epoll_wait(epoll_.get(), &event, 1, kRetireAfterMs);
    if (stopping_ || (ready == 0 && retire(self))) return;
    if (ready <= 0) continue;
    if (--free_workers_ == 0) {
      const MutexLock lock(mutex_);
      start_worker();
    }
    handle(event.data.ptr);
    ++free_workers_;
  }
}

// Returns false if the worker is still needed.
bool Server::retire(Worker self) {
  std::thread earlier;
  {
    const MutexLock lock(mutex_);
    size_t free = free_workers_;
    if (stopping_ || free <= cores_ || !free_workers_.compare_exchange_strong(free, free - 1)) {
      return false;
    }
    earlier = std::exchange(retired_, std::move(*self));
    workers_.erase(self);
  }
  if (earlier.joinable()) earlier.join();
  return true;
}

void Server::handle(void* source) {
  if (source == &tcp_ || source == &local_) return accept_from(*static_cast<Socket*>(source));
  if (source == &liveness_signal_) return answer_liveness_check();
  auto* entry = static_cast<ConnectionTable::Entry*>(source);
  if (!entry->serve([this, entry] { watch(entry->fd(), entry, EPOLL_CTL_MOD); })) {
    connections_.remove(*entry);
  }
}

bool Server::check_liveness(Millis timeout) {
  const auto deadline = Steady::now() + timeout;
  const MutexLock lock(liveness_mutex_);
  const uint64_t before = liveness_answers_;
  eventfd_write(liveness_signal_.get(), 1);
  while (liveness_answers_ == before && liveness_answered_.wait_until(liveness_mutex_, deadline)) {
  }
  return liveness_answers_ > before;
}

void Server::answer_liveness_check() {
  eventfd_t asked = 0;
  eventfd_read(liveness_signal_.get(), &asked);
  services_.store.ping();
  {
    const MutexLock lock(liveness_mutex_);
    ++liveness_answers_;
  }
  liveness_answered_.notify_all();
  watch(liveness_signal_.get(), &liveness_signal_, EPOLL_CTL_MOD);
}

// Connections for which there is no room wait in the kernel's backlog. The listener stays readable
// meanwhile, so without the pauses a worker would spin.
void Server::accept_from(Socket& listener) {
  ConnectionTable::Entry* unwatched = nullptr;
  try {
    while (!stopping_ && listener.readable()) {
      if (!connections_.make_room()) {
        std::this_thread::sleep_for(kAcceptPause);
        continue;
      }
      std::optional<Socket> socket = listener.accept();
      if (!socket) break;
      socket->timeouts.timeout = settings_.stall_timeout;
      unwatched = connections_.add(std::move(*socket));
      if (unwatched != nullptr) watch(unwatched->fd(), unwatched, EPOLL_CTL_ADD);
      unwatched = nullptr;
    }
  } catch (const std::system_error& error) {  // The process is out of descriptors or memory.
    if (unwatched != nullptr) connections_.remove(*unwatched);
    journal().write(Journal::kWarning, error.what());
    std::this_thread::sleep_for(Millis(100));
  }
  watch(listener.fd(), &listener, EPOLL_CTL_MOD);
}

Store::Counters Server::counters() {
  Store::Counters counters = connections_.counters();
  counters["search_requests_total"] = services_.searches;
  counters["protocol_errors_total"] = services_.refusals;
  counters["denied_clients_total"] = services_.denials;
  counters["stalled_clients_total"] = services_.stalls;
  counters["get_mapped_bytes_total"] = services_.mapped_bytes;
  {
    const MutexLock lock(mutex_);
    counters["workers"] = workers_.size();
  }
  if (services_.nics) {
    counters["rdma_work_requests_total"] = services_.nics->counters().requests;
    counters["rdma_doorbells_total"] = services_.nics->counters().doorbells;
    counters["rdma_bytes_total"] = services_.nics->counters().bytes;
  }
  return counters;
}

}  // namespace ctxmem
