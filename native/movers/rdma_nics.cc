#include "movers/rdma_nics.h"

#include <algorithm>

namespace ctxmem::rdma {
namespace {

constexpr Millis kWatchPause{1000};
constexpr Millis kPauseAfterFailedRegistration{60'000};

}  // namespace

Nics::Nics(Bytes arena, const std::vector<PathFilter>& filters, const wire::FabricOptions& options,
           Journal& journal)
    : arena_(arena), options_(options), journal_(journal), ports_(filters) {
  const std::vector<std::string> failures = refresh();
  if (!filters.empty() && !failures.empty()) throw Refusal(Refusal::kTransport, failures.front());
  for (const PathFilter& filter : filters) {
    if (!working()->nics.contains(filter.device)) {
      throw Refusal(Refusal::kTransport,
                    "RDMA device " + filter.device + " has no such active port");
    }
  }
  if (ports_.current()->devices.empty()) throw Refusal(Refusal::kTransport, "no RDMA device");
  for (const std::string& failure : failures) journal_.write(Journal::kWarning, failure);
  watcher_ = background_thread("ctxmem-nics", [this] { watch(); });
}

Nics::~Nics() {
  {
    const MutexLock lock(mutex_);
    closing_ = true;
  }
  closed_.notify_all();
  watcher_.join();
}

void Nics::watch() {
  for (;;) {
    {
      const auto until = Steady::now() + kWatchPause;
      const MutexLock lock(mutex_);
      while (!closing_ && closed_.wait_until(mutex_, until)) {
      }
      if (closing_) return;
    }
    const std::string before = describe();
    for (const std::string& failure : refresh()) journal_.write(Journal::kWarning, failure);
    if (const std::string now = describe(); now != before) {
      journal_.write(Journal::kWarning, "RDMA ports are now: " + (now.empty() ? "none" : now));
    }
  }
}

// A NIC keeps its registration while its port is down, so that a flap costs none.
std::vector<std::string> Nics::refresh() {
  const auto found = ports_.current();
  ports_.forget_closed_devices();
  const auto before = working();
  auto next = std::make_shared<Working>();
  std::vector<std::string> failures;
  for (const auto& [name, device] : found->devices) {
    const auto known = before->nics.find(name);
    if (known != before->nics.end() && known->second->device == device) {
      next->nics.insert(*known);
    } else if (std::ranges::count(found->usable, name, &Path::device) > 0 &&
               Steady::now() >= next_try_[name]) {
      try {
        next->nics.emplace(name, register_arena(device));
      } catch (const Refusal& error) {
        failures.push_back("cannot use " + name + ": " + error.what());
        next_try_[name] = Steady::now() + kPauseAfterFailedRegistration;
      }
    }
  }
  std::ranges::copy_if(found->usable, std::back_inserter(next->paths),
                       [&](const Path& path) { return next->nics.contains(path.device); });
  const MutexLock lock(mutex_);
  working_ = std::move(next);
  return failures;
}

// A completion is strictly ordered behind the writes of its READs, so the arena needs no flush.
std::shared_ptr<const Nic> Nics::register_arena(std::shared_ptr<Device> device) const {
  Nic nic{std::move(device), {}};
  for (const Bytes region : split_region(arena_, nic.device->max_region())) {
    nic.arena.push_back(
        nic.device->register_memory(region, Role::kInitiator, ordering_of(options_)));
  }
  return std::make_shared<const Nic>(std::move(nic));
}

std::shared_ptr<const Nics::Working> Nics::working() const {
  const MutexLock lock(mutex_);
  return working_;
}

std::unique_ptr<Mover> Nics::accept(const wire::RdmaConnect& theirs, const Socket& peer,
                                    wire::RdmaConnect& ours) {
  const auto now = working();
  std::vector<Path> paths = now->paths;
  if (theirs.wanted_gid != wire::Gid{}) {
    std::erase_if(paths, [&](const Path& path) { return path.gid != theirs.wanted_gid; });
  }
  paths = paths_towards(paths, theirs.fabric, theirs.gid);
  if (paths.empty()) {
    throw Refusal(Refusal::kTransport,
                  "the node has no such RDMA port as the client needs; it has " + describe());
  }
  const Path& path = paths[turn_++ % paths.size()];
  const auto& nic = now->nics.at(path.device);
  auto queue_pair = nic->device->create_queue_pair(path, Role::kInitiator, options_);
  queue_pair->connect(theirs);
  ours = queue_pair->endpoint();
  return std::make_unique<RdmaMover>(nic, std::move(queue_pair), peer, counters_);
}

std::vector<wire::Port> Nics::ports() const {
  const auto now = working();
  std::map<std::pair<std::string, int>, uint8_t> numbers;
  std::vector<wire::Port> ports;
  for (const Path& path : now->paths) {
    if (ports.size() == wire::kMaxPorts) break;
    const auto number = numbers.try_emplace({path.device, path.port}, numbers.size()).first;
    ports.push_back({number->second, path.fabric, path.gid});
  }
  return ports;
}

std::string Nics::describe() const {
  std::string text;
  for (const Path& path : best_paths(working()->paths)) {
    text += (text.empty() ? "" : ", ") + path.describe();
  }
  return text;
}

}  // namespace ctxmem::rdma
