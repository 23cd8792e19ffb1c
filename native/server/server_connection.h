#pragma once

#include <atomic>
#include <set>

#include "base/journal.h"
#include "base/mutex.h"
#include "base/ranges.h"
#include "movers/rdma_nics.h"
#include "movers/shm.h"
#include "routing/directory.h"
#include "server/authenticator.h"
#include "server/latency.h"
#include "server/replicated_spaces.h"
#include "store/store.h"
#include "wire/cluster_messages.h"

namespace ctxmem {

// A value that one thread replaces while others read it.
template <typename T>
class Replaceable {
 public:
  T get() const {
    const MutexLock lock(mutex_);
    return value_;
  }
  void set(T value) {
    const MutexLock lock(mutex_);
    value_ = std::move(value);
  }

 private:
  mutable Mutex mutex_;
  T value_ GUARDED_BY(mutex_);
};

// What all of a node's connections share.
struct Services {
  static constexpr size_t kBlocksPerDirectoryEntry = 32;
  static constexpr size_t kLeastDirectoryEntries = 16384;

  Services(Store& served, wire::Welcome identity) : store(served), welcome(std::move(identity)) {}

  Store& store;
  wire::Welcome welcome;
  Directory directory{
      std::max(kLeastDirectoryEntries, store.max_blocks() / kBlocksPerDirectoryEntry)};
  ReplicatedSpaces replicated;
  Authenticator authenticator;
  Replaceable<std::shared_ptr<const TlsContext>> tls;  // null without TLS
  Replaceable<wire::Members> members;
  Replaceable<std::set<std::string>> dram_readers;  // tenants that may map the arena as any user
  SharedFiles files;
  Journal journal;
  std::unique_ptr<rdma::Nics> nics;  // null without RDMA
  struct {
    Latency lookup, get, put, flush;
  } latencies;
  std::atomic<uint64_t> searches = 0;  // requests that ask where blocks are, or would go
  std::atomic<uint64_t> refusals = 0;
  std::atomic<uint64_t> denials = 0;
  std::atomic<uint64_t> stalls = 0;
  std::atomic<uint64_t> mapped_bytes = 0;
};

// The node's end of one connection. A request holds its pins and reservations on the stack, so
// however it ends, nothing stays behind.
class ServerConnection {
 public:
  // Runs once the client is authenticated, and throws Refusal if the node has no room for it.
  using Admit = std::function<void(const Authenticator::Principal&, wire::Purpose)>;

  ServerConnection(Socket socket, Services& services, Admit admit);

  // Serves the requests that have arrived. Returns false if the connection is over.
  bool serve();
  // Tells the client that the node needs the connection's place, and ends it. No thread may be
  // serving it.
  void evict();

  const Socket& socket() const { return socket_; }
  // Whether its token is revoked, or it was accepted before that time and has still not greeted.
  // Any thread may ask.
  bool unauthorized_since(Steady::time_point then) const {
    return greeted_ ? principal_->revoked.load() : accepted_ < then;
  }
  Steady::time_point accepted() const { return accepted_; }

 private:
  void dispatch(const wire::Frame& frame);
  void greet();
  std::string new_ticket(bool over_tls, wire::Purpose purpose) const;
  template <typename Request>
  Request checked(const wire::Frame& frame, size_t max_keys);
  bool answer_query(const wire::Frame& frame);
  wire::Spaces spaces_of(const wire::ListSpaces& request);
  void trace(const wire::Trace& request);
  Lease read(const auto& request, wire::Blocks& reply);
  void open(const wire::Open& request);
  void push_parts(const Lease& lease);
  bool may_map_arena() const;
  void send_arena();
  void lend(const wire::Lease& request);
  wire::Frame next_step();
  void get(const wire::Get& request);
  void put(const wire::Put& request);
  void fill(RangeCursor payload);
  void session_call(const wire::SessionRequest& request);
  void connect_rdma(const wire::RdmaConnect& theirs);
  Mover& mover();
  ShmMover& shm();

  Socket socket_;
  Services& services_;
  const Steady::time_point accepted_ = Steady::now();
  const Admit admit_;
  std::shared_ptr<const Authenticator::Principal> principal_;
  std::atomic<bool> greeted_ = false;  // Once this is set, principal_ no longer changes.
  bool greeting_only_ = false;
  bool brief_ = true;  // whether the last request took only microseconds
  bool offers_arena_ = false;
  bool reads_ahead_ = false;
  std::unique_ptr<Mover> mover_;  // null over TCP
};

// The tenant's namespaces of that model that hold blocks.
wire::Spaces model_spaces(Store& store, std::string_view model, std::string_view tenant);

inline void require(bool condition, Refusal::Code code, const char* message) {
  if (!condition) throw Refusal(code, message);
}

// The one place where a request's namespace becomes its tenant's.
template <typename Request>
Request ServerConnection::checked(const wire::Frame& frame, size_t max_keys) {
  auto request = frame.as<Request>();
  if constexpr (requires { request.marks; }) {
    require(request.marks.size() <= max_keys, Refusal::kLimit, "too many marks in one frame");
  } else {
    require(request.keys.size() <= max_keys, Refusal::kLimit, "too many keys in one frame");
  }
  if (principal_->role == Grant::Role::kNode) {
    wire::Namespace::decode_with_tenant(request.space);
  } else {
    wire::Namespace::decode(request.space);
    request.space += principal_->tenant;
  }
  return request;
}

}  // namespace ctxmem
