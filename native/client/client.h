#pragma once

#include "client/crew.h"
#include "client/put.h"
#include "client/queries.h"

namespace ctxmem {

// Thread-safe. It belongs to the process that made it.
class Client {
 public:
  explicit Client(ClientSettings settings) : fleet(std::move(settings)) {}

  // On this thread, with help if the call is wide.
  void run(const std::shared_ptr<Call>& call) {
    call->run(fleet, [&] { transfers_.enlist(call, width_of(*call) - 1); });
    call->wait_until(Steady::time_point::max());
  }

  void submit(const std::shared_ptr<Call>& call) {
    const bool lookup = dynamic_cast<LookupCall*>(call.get()) != nullptr;
    if (!(lookup ? lookups_ : transfers_).enlist(call, width_of(*call))) call->run(fleet);
  }

  // Shares or registers memory now, so that no transfer has to.
  void introduce(Bytes memory) {
    const auto forever = Steady::time_point::max();
    if (fleet.transport() == Transport::kAuto) return;
    const auto peers = fleet.peers(forever);
    for (const Peer& peer : *peers) {
      if (peer.link->view().transport == Transport::kTcp) continue;
      peer.link->with_lane(forever, [&](Lane& lane) {
        for (size_t at = 0; at < memory.size(); at += wire::kMaxRegionBytes) {
          lane.reaches(address_of(&memory[at]));
        }
      });
    }
  }

  Fleet fleet;
  const std::shared_ptr<Convoys> convoys = std::make_shared<Convoys>();
  Durability durability;
  const std::shared_ptr<Outcomes> looked_up = std::make_shared<Outcomes>();
  const std::shared_ptr<Outcomes> got = std::make_shared<Outcomes>();
  const std::shared_ptr<Outcomes> put = std::make_shared<Outcomes>();

 private:
  size_t width_of(const Call& call) { return std::min(call.width(), fleet.lanes()); }

  // Two crews, so that a lookup never waits behind a transfer.
  Crew lookups_{fleet};
  Crew transfers_{fleet};
};

}  // namespace ctxmem
