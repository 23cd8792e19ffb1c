// The messages of protocol version 1 that set up RDMA. messages.h says how to read them.
#pragma once

#include "wire/frame.h"

namespace ctxmem::wire {

constexpr size_t kMaxPorts = 256;

enum class Fabric : uint8_t { kInfiniBand = 0, kRoceV1 = 1, kRoceV2 = 2 };
using Gid = std::array<uint8_t, 16>;

// One address of one of a node's RDMA ports. Addresses of the same port have the same number.
// A WELCOME lists the ports that work now.
struct Port {
  uint8_t number;
  Fabric fabric;
  Gid gid;

  bool operator==(const Port&) const = default;
};

// How one end sets up its queue pairs and registrations; see docs/rdma.md. A WELCOME that leaves
// this out stands for the defaults here, so its ack_timeout is 14 and not 0.
struct FabricOptions {
  static constexpr bool kComposite = true;
  uint8_t traffic_class = 0;
  uint8_t service_level = 0;
  uint16_t partition_key = 0;  // 0: the first in the port's table
  uint8_t ack_timeout = 14;    // 4.096 us times 2 to this power
  bool relaxed_ordering = false;

  bool operator==(const FabricOptions&) const = default;
  static void fields(auto& m, auto& io) {
    io(m.traffic_class, m.service_level, m.partition_key, m.ack_timeout, m.relaxed_ordering);
  }
};

// One end of a queue pair. The client sends its own, and the node answers with its own.
// movers/rdma.h gives the steps around this exchange.
//
//   fabric       The kind of GID. It is the gid_type of ibv_query_gid_ex; ibv_query_gid_type
//                numbers the kinds differently.
//   gid          The GID in network order, as ibv_query_gid gives it.
//   lid          The port's LID, or 0 on RoCE.
//   queue_pair   The queue pair's number.
//   first_psn    The first packet sequence number, which is 24 random bits.
//   mtu          The port's active MTU in bytes, from 256 to 4,096, and not the ibv_mtu enumerator.
//   max_reads    The limit on READs in flight, at least 1. A client sends max_qp_rd_atom capped at
//                255, or less.
//   max_message  The port's max_msg_sz, at least the MTU. The node splits transfers to fit.
struct RdmaConnect {
  static constexpr Type kType = Type::kRdmaConnect;
  Fabric fabric{};
  Gid gid{};
  uint16_t lid = 0;
  uint32_t queue_pair = 0;
  uint32_t first_psn = 0;
  uint16_t mtu = 0;
  uint8_t max_reads = 0;
  uint32_t max_message = 0;
  Gid wanted_gid = {};  // the address of the node's that the client asks for; zero: any
  static void fields(auto& m, auto& io) {
    io(m.fabric, m.gid, m.lid, m.queue_pair, m.first_psn, m.mtu, m.max_reads, m.max_message);
    io.trailing(m.wanted_gid);
  }
};

}  // namespace ctxmem::wire
