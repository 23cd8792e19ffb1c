#pragma once

#include <queue>

#include "simulate/forest.h"
#include "store/store.h"

namespace ctxmem {

// Plays requests against the node's own Store, on a virtual clock, with blocks of one granule and
// no payload. Requests and transfers take no time. Not thread-safe.
//
// The node is asked for what the engine's own cache lacks, and is given what was computed.
class Simulator {
 public:
  struct Settings {
    Policy policy;
    size_t dram_blocks;
    size_t flash_blocks;
  };
  struct Request {
    int64_t time_ms;
    int64_t leaf;
    int64_t session;  // -1: none
    int64_t hbm_hits;
    int64_t hint;  // 0: none, 1: a tool call, 2: a person
    int64_t hint_ms;
  };
  struct Outcome {
    int64_t dram_hits = 0;
    int64_t flash_hits = 0;
    int64_t flash_writes = 0;
  };

  Simulator(Forest forest, const Settings& settings);

  // Requests must be played in time order.
  Outcome play(const Request& request);

 private:
  using LaterHint = std::tuple<int64_t, int64_t, int64_t>;  // time, session, hint

  Store::Settings store_settings(const Settings& settings) const;
  void advance(int64_t time_ms);
  void get(Keys keys, Outcome& outcome);
  // Stores the request's keys from `first` on. Returns how many blocks went to flash.
  int64_t put(size_t first, const Label& label);
  int64_t write_behind();

  Forest forest_;
  size_t flash_blocks_;
  size_t on_flash_ = 0;
  uint64_t now_ms_ = 1;
  Store node_;
  TierPort* flash_ = nullptr;
  std::priority_queue<LaterHint, std::vector<LaterHint>, std::greater<>> hints_;
  std::vector<Key> keys_;
  std::vector<uint32_t> sizes_;
};

}  // namespace ctxmem
