#pragma once

#include <unordered_map>
#include <unordered_set>

#include "server/server_connection.h"

namespace ctxmem {

// A node's open connections, and the rules that share max_connections among clients. Thread-safe.
//
// A connection counts towards the limit from its HELLO on, since only then is it known whose it is.
// Connections that have yet to greet, or that only greet, have room beyond the limit, so an
// operator is answered even by a full node. Spare connections may take half of the limit, which
// leaves the other half to those that clients cannot do without. At the limit, a new connection
// takes the place of an idle one, from the tenant that has the most.
//
// These rules complete those in docs/protocol.md:
// - A spare connection is admitted while spare ones have under half of the node's limit and of the
//   tenant's. It evicts only a connection of purpose 0 that has been idle for 5 s.
// - A connection for test transfers takes one of 8 places beyond the limit, or else is admitted
//   like one that a call needs. A connection with an operator's token needs no place.
// - The node never evicts from another tenant that has no more connections than the newcomer's
//   tenant. A tenant at its own limit evicts only its own connections.
// - The node accepts 64 sockets beyond its limit. When those are taken too, it closes the oldest
//   connection without a place, once that connection is 0.5 s old.
//
// The table's lock is taken when a connection opens, greets or closes, and never for a request.
// It comes before the lock of an entry.
class ConnectionTable {
  struct Group;

 public:
  // The sockets that may be open beyond max_connections.
  static constexpr size_t kHeadroom = 64;
  // How many of those are kept for the test transfers of `ctxmem doctor`.
  static constexpr size_t kDiagnosisReserve = 8;

  class Entry {
   public:
    Entry(ConnectionTable& table, Socket socket);

    // For the worker that the socket has woken. Serves the requests that have arrived, and then
    // calls `rearm`, after which the entry may be another worker's. Returns false instead if the
    // connection is over.
    bool serve(const std::function<void()>& rearm);
    int fd() const { return connection_.socket().fd(); }

   private:
    friend class ConnectionTable;
    static constexpr Steady::time_point kBusy = Steady::time_point::max();

    // Does nothing, and returns false, if a request is running or has arrived.
    bool evict_if_idle();

    ServerConnection connection_;
    Mutex mutex_;  // keeps a worker and an eviction from using the socket at once
    bool evicted_ GUARDED_BY(mutex_) = false;
    // Changes under mutex_. The search for a victim reads it without.
    std::atomic<Steady::time_point> idle_since_ = Steady::now();
    // The table's lock guards these two. An entry that was evicted is in no group.
    Group* group_ = nullptr;
    wire::Purpose purpose_ = wire::Purpose::kUnstated;
  };

  ConnectionTable(Services& services, size_t max_connections)
      : services_(services), max_connections_(max_connections) {}

  // Whether one more socket may be accepted. If need be, it ends a connection that has been
  // without a place for too long.
  bool make_room();
  // The entry lives until remove() or clear(). Null after close().
  Entry* add(Socket socket);
  void remove(Entry& entry);

  void interrupt_unauthorized(Steady::time_point accepted_before);
  // Interrupts every connection, and takes no more.
  void close();
  // No worker may be running.
  void clear();
  Store::Counters counters();

 private:
  struct Group {
    std::unordered_set<Entry*> entries;
    size_t spares = 0;
  };

  void admit(Entry& entry, const Authenticator::Principal& principal, wire::Purpose purpose);
  [[noreturn]] void refuse(bool spare, const char* why) REQUIRES(mutex_);
  bool evict_from(Group& group, bool for_spare) REQUIRES(mutex_);
  bool evict_fairly(Group& own, bool for_spare) REQUIRES(mutex_);
  void join(Entry& entry, Group& group) REQUIRES(mutex_);
  void leave(Entry& entry) REQUIRES(mutex_);
  bool counts_towards_limit(const Group& group) const REQUIRES(mutex_);

  Services& services_;
  const size_t max_connections_;

  Mutex mutex_;
  std::unordered_map<Entry*, std::unique_ptr<Entry>> entries_ GUARDED_BY(mutex_);
  Group unadmitted_ GUARDED_BY(mutex_);
  Group diagnosis_ GUARDED_BY(mutex_);
  // Other nodes count as one more tenant.
  std::map<std::pair<Grant::Role, std::string>, Group> tenants_ GUARDED_BY(mutex_);
  size_t admitted_ GUARDED_BY(mutex_) = 0;  // in all of tenants_
  size_t spares_ GUARDED_BY(mutex_) = 0;
  uint64_t evictions_ GUARDED_BY(mutex_) = 0;
  uint64_t refusals_ GUARDED_BY(mutex_) = 0;
  bool closed_ GUARDED_BY(mutex_) = false;
};

}  // namespace ctxmem
