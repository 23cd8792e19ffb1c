#include <memory>
#include <thread>

#include "tests/test_store.h"

namespace ctxmem {
namespace {

constexpr uint64_t kKeys = 48;
constexpr uint64_t kLongestPinMs = 100;

// Overlapping transfers on a tiny store, with every writer's bytes different. Parents are
// arbitrary, so there are forks, gaps and cycles.
class Simulation {
 public:
  explicit Simulation(uint64_t seed)
      : random_(seed), store_(16, seed % 2 == 0 ? 14 : 1000), with_sessions_(seed % 3 == 0) {}

  void step() {
    const uint64_t choice = random_.below(10);
    if (choice < 3) return writers_.size() < 3 ? begin_put() : end_put();
    if (choice < 5) return writers_.empty() ? begin_put() : end_put();
    if (choice < 8) return readers_.size() < 2 ? begin_get() : end_get();
    if (choice == 8 && !readers_.empty()) return end_get();
    if (random_.one_in(2)) session_call();
    store_.now_ms += random_.below(30);
    if (random_.one_in(4)) store_.sweep();
  }

  void finish() {
    while (!writers_.empty()) end_put();
    while (!readers_.empty()) end_get();
    store_.now_ms += kLongestPinMs;
    store_.sweep();
    uint64_t used = 0;
    for (uint64_t number = 0; number < kKeys; ++number) {
      if (stored(key_of(number))) used += Arena::footprint(model_[key_of(number)].size);
    }
    EXPECT_EQ(used + store_.counter("dram_free_bytes"), store_.memory().size());
    EXPECT_GT(store_.counter("get_hit_blocks_total"), 20U);
    EXPECT_GT(store_.counter("evicted_blocks_total"), 20U);
    EXPECT_TRUE(with_sessions_ || store_.counter("expired_blocks_total") > 20);
    EXPECT_EQ(store_.counter("pinned_bytes"), 0U);
    store_.expect_no_leak();
  }

 private:
  struct Block {
    uint64_t seed;
    uint32_t size;
    uint64_t ttl_ms;
    uint64_t used_ms;
  };
  template <typename Handle>
  struct Transfer {
    std::vector<Key> keys;
    Handle handle;
    std::vector<Block> blocks;
  };

  std::vector<Key> some_keys() {
    std::vector<Key> keys(random_.between(1, 5));
    uint64_t number = random_.below(kKeys);
    for (Key& key : keys)
      key = key_of((number += random_.one_in(5) ? random_.below(kKeys) : 1) % kKeys);
    return keys;
  }

  // The store may forget what it likes, but may find only what was put and has not expired.
  Block found(const Key& key) {
    Block& block = model_.at(key);
    EXPECT_TRUE(block.ttl_ms == 0 || store_.now_ms - block.used_ms < block.ttl_ms);
    block.used_ms = store_.now_ms;
    return block;
  }

  bool stored(const Key& key) {
    const bool present = store_.lookup(kSpace, {&key, 1}) == 1;
    if (present) found(key);
    return present;
  }

  std::string some_session() { return std::to_string(random_.below(3)); }

  void session_call() {
    store_.session_call(some_session(), static_cast<SessionAction>(random_.below(6)),
                        random_.below(kLongestPinMs));
  }

  void begin_put() {
    const auto keys = some_keys();
    PutOptions options{.chain = !random_.one_in(4)};
    options.size = static_cast<uint32_t>(random_.between(1, 3 * kBlock));
    options.label.ttl_ms = random_.one_in(3) ? 40 : 0;
    if (with_sessions_) options.label = {some_session(), "", 0};
    if (!random_.one_in(3)) options.parent = key_of(random_.below(kKeys));
    auto& [_, reservation, blocks] =
        *writers_.emplace_back(new Transfer<Reservation>{keys, store_.begin(keys, options), {}});
    ASSERT_GT(reservation.count(), 0U);
    for (size_t i = 0; i < reservation.count(); ++i) {
      if (reservation.statuses()[i] == Status::kOk) found(keys[i]);
      blocks.push_back({++writes_, options.size, options.label.ttl_ms, 0});
      write_block(reservation, i, writes_);
    }
  }

  void end_put() {
    const auto writer = random_.take(writers_);
    if (random_.one_in(4)) return;  // its client died
    auto& [keys, reservation, blocks] = *writer;
    std::vector<size_t> absent;
    for (size_t i = 0; i < reservation.count(); ++i) {
      if (reservation.statuses()[i] == Status::kWanted && !stored(keys[i])) absent.push_back(i);
    }
    store_.commit(reservation);
    // Backwards, since the first of a batch's equal keys wins.
    for (auto i = absent.rbegin(); i != absent.rend(); ++i) {
      if (reservation.statuses()[*i] != Status::kOk) continue;
      model_[keys[*i]] = blocks[*i];
      model_[keys[*i]].used_ms = store_.now_ms;
      EXPECT_TRUE(stored(keys[*i]));
    }
  }

  void begin_get() {
    const auto keys = some_keys();
    auto& [_, lease, blocks] =
        *readers_.emplace_back(new Transfer<Lease>{keys, store_.read(kSpace, keys), {}});
    for (size_t i = 0; i < lease.count(); ++i) {
      blocks.push_back(lease.statuses()[i] == Status::kOk ? found(keys[i]) : Block{});
    }
  }

  void end_get() {
    const auto reader = random_.take(readers_);
    for (size_t i = 0; i < reader->blocks.size(); ++i) {
      const Block& block = reader->blocks[i];
      EXPECT_TRUE(block.size == 0 || block_holds(reader->handle, i, block.seed, block.size));
    }
  }

  Random random_;
  TestStore store_;
  bool with_sessions_;  // or with expiry: a pin or prefetch would outdate the model
  std::map<Key, Block> model_;
  std::vector<std::unique_ptr<Transfer<Reservation>>> writers_;
  std::vector<std::unique_ptr<Transfer<Lease>>> readers_;
  uint64_t writes_ = 0;
};

TEST(StoreModel, GivesTheWinningBytesOrAMissAndLeaksNothing) {
  for (uint64_t seed = 0; seed < 20 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Simulation simulation(seed);
    for (int step = 0; step < 3000 && !HasFailure(); ++step) simulation.step();
    simulation.finish();
  }
}

TEST(StoreModel, HoldsUnderThreads) {
  TestStore store(16);
  const auto work = [&store](uint64_t seed) {
    Random random(seed);
    for (int step = 0; step < 2000; ++step) {
      const uint64_t first = random.below(kKeys);
      const auto keys = keys_from(first, random.between(1, 8));
      if (random.one_in(2)) {
        store.put(
            keys,
            {.parent = key_of(first - 1), .label = {"", "", 50 * seed}, .timeout = Millis(1)});
      }
      const Lease lease = store.read(kSpace, keys);
      ++store.now_ms;
      if (random.one_in(50)) store.sweep();
      for (size_t i = 0; i < lease.count(); ++i) {
        ASSERT_TRUE(lease.statuses()[i] != Status::kOk || block_holds(lease, i, first + i, kBlock));
      }
    }
  };
  std::array threads{std::thread(work, 0), std::thread(work, 1), std::thread(work, 2),
                     std::thread(work, 3)};
  for (std::thread& thread : threads) thread.join();
  EXPECT_GT(store.counter("get_hit_blocks_total"), 1000U);
  store.expect_no_leak();
}

}  // namespace
}  // namespace ctxmem
