// What Python holds of a client and of its calls.
#pragma once

#include "base/fork.h"
#include "bindings/bindings.h"
#include "client/client.h"

namespace ctxmem::python {

using Deadline = std::optional<double>;

inline Steady::time_point after(Deadline seconds) {
  return seconds ? Steady::now() + millis_of(*seconds) : Steady::time_point::max();
}

// Keeps the caller's buffer alive for as long as the call can touch it.
class CallHandle {
 public:
  CallHandle(std::shared_ptr<Call> call, nb::object buffer)
      : call_(std::move(call)), buffer_(std::move(buffer)) {}
  CallHandle(const CallHandle&) = delete;
  CallHandle& operator=(const CallHandle&) = delete;
  ~CallHandle() {
    if (call_.inherited()) return;
    call_.get()->cancel();
    wait_for(*call_.get(), std::nullopt);
  }

  std::shared_ptr<Call> call() const {
    if (call_.inherited()) throw std::runtime_error("the call belongs to the parent process");
    return call_.get();
  }
  void cancel() const { call()->cancel(); }
  bool wait(Deadline timeout) const { return wait_for(*call(), timeout); }
  static bool wait_for(Call& running, Deadline timeout) {
    if (running.wait_until({})) return true;
    if (timeout == 0) return false;
    const nb::gil_scoped_release released;
    return running.wait_until(after(timeout));
  }

 private:
  ProcessLocal<Call> call_;
  nb::object buffer_;
};

// Gives each process a Client of its own. Its state is guarded by the GIL.
class ClientHandle {
 public:
  explicit ClientHandle(ClientSettings settings)
      : settings_(std::move(settings)), client_(std::make_shared<Client>(settings_)) {}

  std::shared_ptr<Client> get() {
    if (closed_) throw std::runtime_error("the client is closed");
    if (client_.inherited()) client_.reset(std::make_shared<Client>(settings_));
    return client_.get();
  }

  // This may hold the last reference to the client, whose destructor waits for threads, so the
  // reference is dropped without the GIL too.
  template <typename Work>
  auto without_gil(const Work& work) {
    std::shared_ptr<Client> held = get();
    const nb::gil_scoped_release released;
    const std::shared_ptr<Client> client = std::move(held);
    return work(*client);
  }

  void close() {
    std::shared_ptr<Client> last = client_.get();
    closed_ = true;
    client_.reset(nullptr);
    const nb::gil_scoped_release released;
    last.reset();
  }

  // A call on a GPU's memory is only made here. Python's threads run it.
  std::unique_ptr<CallHandle> start(const std::shared_ptr<Call>& call, nb::object buffer, bool wait,
                                    std::shared_ptr<Outcomes> outcomes = nullptr,
                                    bool on_gpu = false) {
    call->count_in(std::move(outcomes));
    auto handle = std::make_unique<CallHandle>(call, std::move(buffer));
    if (on_gpu) return handle;
    without_gil([&](Client& client) { wait ? client.run(call) : client.submit(call); });
    return handle;
  }

  nb::list log() {
    const auto client = client_.get();
    return client ? take_log(client->cluster.stats().journal) : nb::list();
  }

 private:
  ClientSettings settings_;
  ProcessLocal<Client> client_;
  bool closed_ = false;
};

void bind_gpu(nb::module_& module, nb::class_<ClientHandle>& client);
void bind_routing(nb::module_& module, nb::class_<ClientHandle>& client);

}  // namespace ctxmem::python
