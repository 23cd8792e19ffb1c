#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "store/store.h"
#include "tests/support.h"

namespace ctxmem {

constexpr uint32_t kBlock = 1024;
constexpr std::string_view kSpace = "space";

inline std::vector<Key> keys_from(uint64_t first, size_t count) {
  std::vector<Key> keys;
  while (keys.size() < count) keys.push_back(key_of(first + keys.size()));
  return keys;
}

inline uint64_t number_of(const Key& key) { return std::bit_cast<std::array<uint64_t, 2>>(key)[0]; }

inline void write_block(const Lease& lease, size_t i, uint64_t seed) {
  const std::vector<std::byte> payload = payload_of(seed, lease.sizes()[i]);
  size_t at = 0;
  for (const Bytes piece : lease.pieces(i)) {
    std::memcpy(piece.data(), &payload.at(at), piece.size());
    at += piece.size();
  }
}

inline bool block_holds(const Lease& lease, size_t i, uint64_t seed, size_t size) {
  std::vector<std::byte> bytes;
  for (const Bytes piece : lease.pieces(i)) bytes.insert(bytes.end(), piece.begin(), piece.end());
  return lease.sizes()[i] == size && bytes.size() == size &&
         std::memcmp(bytes.data(), payload_of(seed, size).data(), size) == 0;
}

struct PutOptions {
  bool chain = true;
  std::optional<Key> parent{};
  uint32_t size = kBlock;
  Label label{};
  Millis timeout{0};
  std::string_view space = kSpace;
};

// A store with a clock to turn by hand, used the way a connection uses it.
class TestStore : public Store {
 public:
  explicit TestStore(size_t blocks, size_t max_blocks = 1'000'000)
      : TestStore(Settings{.capacity = blocks * kBlock,
                           .max_blocks = max_blocks,
                           .pin_quota = blocks * kBlock / 2}) {}
  explicit TestStore(const Settings& settings)
      : Store(settings, [this] { return now_ms.load(); }) {}

  Reservation begin(Keys keys, const PutOptions& options = {}) {
    const std::vector<uint32_t> sizes(keys.size(), options.size);
    return reserve({options.space, options.label, options.chain, options.parent, keys, sizes},
                   options.timeout);
  }

  // Each block's bytes follow from its key. Returns how many are stored.
  size_t put(Keys keys, PutOptions options = {}) {
    size_t stored = 0;
    while (!keys.empty()) {
      Reservation reservation = begin(keys, options);
      for (size_t i = 0; i < reservation.count(); ++i) {
        write_block(reservation, i, number_of(keys[i]));
        options.parent = keys[i];
      }
      commit(reservation);
      stored += std::ranges::count(reservation.statuses(), Status::kOk);
      keys = keys.subspan(reservation.count());
    }
    return stored;
  }

  // As a chunked prefill stores a chain.
  void put_in_calls(Keys keys, size_t per_call) {
    for (size_t at = 0; at < keys.size(); at += per_call) {
      put(keys.subspan(at, std::min(per_call, keys.size() - at)),
          {.parent = at > 0 ? std::optional(keys[at - 1]) : std::nullopt});
    }
  }

  // Unrelated blocks, never seen before.
  size_t put_others(size_t count, uint32_t size = kBlock) {
    return put(keys_from(next_other_.fetch_add(count), count), {.chain = false, .size = size});
  }

  // Such as "110": which keys are stored.
  using Store::presence;
  std::string presence(Keys keys) {
    std::string text;
    for (const Status status : exists(kSpace, keys)) text += status == Status::kOk ? '1' : '0';
    return text;
  }

  uint64_t counter(const std::string& name) { return counters().at(name); }

  // Nothing is pinned or reserved, and all that is left can be evicted.
  void expect_no_leak() {
    EXPECT_EQ(counter("pins"), 0U);
    EXPECT_EQ(counter("dram_reserved_bytes"), 0U);
    // Twice, since a stand-in takes no space and so goes only before a newer block.
    for (int round = 0; round < 2; ++round) {
      now_ms += 60'000;
      EXPECT_EQ(put_others(1, static_cast<uint32_t>(memory().size())), 1U);
    }
    EXPECT_EQ(counter("index_entries"), 1U);
    EXPECT_EQ(counter("dram_blocks"), 1U);
    EXPECT_EQ(counter("dram_bytes"), memory().size());
    EXPECT_EQ(counter("dram_free_bytes"), 0U);
  }

  std::atomic<uint64_t> now_ms = 0;

 private:
  std::atomic<uint64_t> next_other_ = uint64_t{1} << 40;
};

}  // namespace ctxmem
