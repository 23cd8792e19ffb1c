#pragma once

#include "client/crew.h"

namespace ctxmem {

// Thread-safe. It belongs to the process that made it.
class Client {
 public:
  explicit Client(ClientSettings settings) : link(std::move(settings)) {}

  // On this thread, with help if the call is wide.
  void run(const std::shared_ptr<Call>& call) {
    call->run(link, [&] { transfers_.enlist(call, width_of(*call) - 1); });
    call->wait_until(Steady::time_point::max());
  }

  void submit(const std::shared_ptr<Call>& call) {
    const bool lookup = dynamic_cast<LookupCall*>(call.get()) != nullptr;
    (lookup ? lookups_ : transfers_).enlist(call, width_of(*call));
  }

  // Shares or registers memory now, so that no transfer has to.
  void introduce(Bytes memory) {
    if (link.transport() == Transport::kAuto || link.transport() == Transport::kTcp) return;
    link.with_lane(Steady::time_point::max(), [&](Lane& lane) {
      for (size_t at = 0; at < memory.size(); at += wire::kMaxRegionBytes) {
        lane.reaches(address_of(&memory[at]));
      }
    });
  }

  Link link;
  Durability durability;

 private:
  size_t width_of(const Call& call) { return std::min(call.width(), link.lanes()); }

  // Two crews, so that a lookup never waits behind a transfer.
  Crew lookups_{link};
  Crew transfers_{link};
};

}  // namespace ctxmem
