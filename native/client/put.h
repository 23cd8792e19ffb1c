#pragma once

#include <future>

#include "client/call.h"
#include "client/courier.h"

namespace ctxmem {

// Where the puts that are under way are going, by their last keys. A put that continues one of
// them follows it, since the nodes may not know its parent yet. Thread-safe.
class Convoys {
 public:
  using Links = std::vector<std::weak_ptr<Link>>;
  using Name = std::pair<std::string, Key>;

  void begin(const Name& name, std::shared_future<Links> links);
  void end(const Name& name);
  std::optional<std::shared_future<Links>> find(const Name& name);

 private:
  std::mutex mutex_;
  std::map<Name, std::shared_future<Links>> under_way_;
};

// A block is ok once any of its replicas is stored.
class PutCall final : public Transfer {
 public:
  struct Options {
    Label label;
    bool chain;
    std::optional<Key> parent;
    std::vector<uint32_t> sizes;  // empty: whole blocks
    size_t replicas = 1;
  };

  PutCall(Target target, Layout layout, Options options, Durability& durability,
          std::shared_ptr<Convoys> convoys);

 private:
  void plan(Fleet& fleet) override;
  void plan_again(Fleet& fleet, const std::deque<Leg>& ended) override;
  void drain(Leg& leg, Lane& lane) override;
  void finishing() override;
  Convoys::Links follow_convoy(Millis timeout);
  Convoys::Links place(const Peers& peers);
  Convoys::Links place_chain(const Peers& peers);
  void place_unrelated(const Peers& peers);
  wire::Put request(Lane& lane, size_t first, size_t count) const;
  void settle(size_t first, std::span<const Status> statuses);

  Options options_;
  Durability& durability_;
  std::shared_ptr<Convoys> convoys_;
  std::optional<std::shared_future<Convoys::Links>> ahead_;
  std::optional<std::promise<Convoys::Links>> going_to_;  // until it is planned
  std::vector<std::shared_ptr<Link>> failed_;
  std::mutex settling_;
};

}  // namespace ctxmem
