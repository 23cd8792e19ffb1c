#pragma once

#include "client/durability.h"
#include "routing/placement.h"

namespace ctxmem {

// Asks every node what it offers a put of these keys; at most wire::kMaxLookupKeys.
std::vector<placement::Offer> collect_offers(std::span<const Peer> peers, const std::string& space,
                                             std::vector<Key> keys, Steady::time_point deadline);

// Copies blocks, with their ancestors, from one node to another. They keep their first put's bytes
// and labels, so a purge finds them on both.
class PrefixCopier {
 public:
  PrefixCopier(const std::string& space, Steady::time_point deadline, Durability& durability,
               std::function<bool()> going);

  // Returns whether `to` now has every one of the blocks that `from` had. It takes at most
  // wire::kMaxTransferKeys keys.
  bool copy(ConnectionPool& from, ConnectionPool& to, const std::vector<Key>& keys);

 private:
  bool copy_run(ConnectionPool& from, ConnectionPool& to, const BlockRun& block_run,
                std::span<const Status> present);
  bool read(ConnectionPool& from, const std::vector<Key>& keys, std::span<const uint32_t> sizes);
  bool write(ConnectionPool& to, wire::Put put);

  const std::string& space_;
  Steady::time_point deadline_;
  Durability& durability_;
  std::function<bool()> going_;
  uint32_t block_bytes_;
  size_t window_;
  std::unique_ptr<std::byte[]> buffer_;
  Layout layout_;
};

}  // namespace ctxmem
