#pragma once

#include <atomic>

#include "base/journal.h"
#include "base/ranges.h"
#include "movers/rdma.h"
#include "movers/shm.h"
#include "store/store.h"

namespace ctxmem {

// What all of a node's connections share.
struct Services {
  Store& store;
  wire::Welcome welcome;
  std::unique_ptr<rdma::Nics> nics;  // null without RDMA
  SharedFiles files;
  Journal journal;
  std::atomic<uint64_t> refusals = 0;
  std::atomic<uint64_t> stalls = 0;
};

// The node's end of one lane. A request holds its pins and reservations on the stack, so however
// it ends, nothing stays behind.
class Connection {
 public:
  Connection(Socket socket, Services& services);

  // Serves the requests that have arrived. False if the connection is over.
  bool serve();

  const Socket& socket() const { return socket_; }

 private:
  void dispatch(const wire::Frame& frame);
  void greet(const wire::Hello& hello);
  Lease read(const auto& request, wire::Blocks& reply);
  void open(const wire::Open& request);
  wire::Frame next_step();
  void get(const wire::Get& request);
  void put(const wire::Put& request);
  void fill(RangeCursor payload);
  void steer(const wire::Steer& request);
  void connect_rdma(const wire::RdmaConnect& theirs);
  Mover& mover();
  ShmMover& shm();

  Socket socket_;
  Services& services_;
  bool greeted_ = false;
  bool brief_ = true;             // whether the last request took only microseconds
  std::unique_ptr<Mover> mover_;  // null over TCP
};

}  // namespace ctxmem
