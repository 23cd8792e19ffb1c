// The part of `make bench-scale` that measures the Store in process. It prints one figure a line.
#include <cstring>
#include <fstream>
#include <future>
#include <iostream>
#include <mutex>
#include <random>

#include "base/hash.h"
#include "bench/lock_clock.h"
#include "store/store.h"

namespace ctxmem::bench {
namespace {

constexpr std::string_view kSpace = "space";
constexpr size_t kPromptBlocks = 2000;
constexpr size_t kNewBlocks = 8;
constexpr size_t kConversations = 500;
constexpr uint32_t kSmallBlock = 1024;

void report(const std::string& name, double value) { std::cout << name << ' ' << value << '\n'; }

uint64_t now_ms() { return static_cast<uint64_t>(seconds_on(Timing::kWall) * 1000); }

// As a node sets it up.
Store::Settings settings_for(size_t blocks, uint32_t block_bytes) {
  return {.capacity = blocks * block_bytes,
          .max_blocks = blocks + 1024,
          .ghost_entries = size_t{2} << 20};
}

std::vector<Key> keys_of(uint64_t conversation, size_t count) {
  std::vector<Key> keys(count);
  for (uint64_t i = 0; i < count; ++i) {
    const uint64_t mixed = fold_multiply(conversation << 24 | i, kGoldenRatio);
    keys[i] = std::bit_cast<Key>(std::array{mixed, conversation << 24 | i});
  }
  return keys;
}

// Stores the keys from `first` on, as the rest of their chain.
void put(Store& store, Keys keys, size_t first, uint32_t block_bytes, const Label& label) {
  const std::vector<uint32_t> sizes(keys.size() - first, block_bytes);
  while (first < keys.size()) {
    const Keys rest = keys.subspan(first);
    const auto parent = first > 0 ? std::optional(keys[first - 1]) : std::nullopt;
    Reservation reservation =
        store.reserve({kSpace, label, true, parent, rest, std::span(sizes).first(rest.size())}, {});
    store.commit(reservation);
    first += reservation.count();
  }
}

// Each conversation has a prompt stored. Older blocks fill the rest, so that every put evicts.
void fill(Store& store, size_t conversations) {
  for (size_t one = conversations; one-- > 0;) {
    put(store, keys_of(one, kPromptBlocks), 0, kSmallBlock, {std::to_string(one), "", 0});
  }
}

void turns() {
  constexpr size_t kRounds = 10;
  Store store(settings_for((kConversations + 100) * kPromptBlocks, kSmallBlock), now_ms);
  fill(store, kConversations + 100);
  std::vector<std::byte> pages((kPromptBlocks + kRounds * kNewBlocks) * kSmallBlock);
  double spent = 0;
  double copying = 0;
  size_t found = 0;
  start_timing_locks(Timing::kWall);
  for (size_t turn = 0; turn < kRounds * kConversations; ++turn) {
    const size_t conversation = turn % kConversations;
    const auto keys =
        keys_of(conversation, kPromptBlocks + (turn / kConversations + 1) * kNewBlocks);
    const Label label{std::to_string(conversation), "", 0};
    spent -= seconds_on(Timing::kWall);
    const size_t hits = store.lookup(kSpace, keys);
    {
      const Lease lease = store.read(kSpace, Keys(keys).first(hits));
      copying -= seconds_on(Timing::kWall);
      std::byte* page = pages.data();
      for (const Bytes piece : lease.all_pieces()) page = std::ranges::copy(piece, page).out;
      copying += seconds_on(Timing::kWall);
    }
    put(store, keys, hits, kSmallBlock, label);
    spent += seconds_on(Timing::kWall);
    found += hits;
  }
  const double locked = stop_timing_locks().total;
  const double count = kRounds * kConversations;
  report("turn_hit_blocks", static_cast<double>(found) / count);
  report("turn_us", spent / count * 1e6);
  report("turn_locked_us", locked / count * 1e6);
  report("turn_locked_share", locked / spent);
  report("turn_locked_share_without_copy", locked / (spent - copying));
}

void lookups() {
  Store store(settings_for(kConversations * kPromptBlocks, kSmallBlock), now_ms);
  fill(store, kConversations);
  std::vector<std::vector<Key>> prompts;
  while (prompts.size() < kConversations) prompts.push_back(keys_of(prompts.size(), kPromptBlocks));
  const auto per_second = [&](uint64_t seed) {
    std::mt19937_64 random(seed);
    const double began = seconds_on(Timing::kWall);
    double count = 0;
    for (; seconds_on(Timing::kWall) < began + 0.25; ++count) {
      check(store.lookup(kSpace, prompts[random() % kConversations]) == kPromptBlocks);
    }
    return count / (seconds_on(Timing::kWall) - began);
  };
  // They take turns, so that a slow period of the machine falls on both.
  constexpr int kRounds = 12;
  double one = 0;
  double two = 0;
  for (int round = 0; round < kRounds; ++round) {
    one += per_second(3 * round);
    auto other = std::async(std::launch::async, per_second, 3 * round + 1);
    two += per_second(3 * round + 2);
    two += other.get();
  }
  report("lookups_per_s_one_thread", one / kRounds);
  report("lookups_per_s_two_threads", two / kRounds);
  report("lookups_speedup", two / one);
}

void time_holds(const std::string& name, const std::function<void()>& work) {
  const double began = seconds_on(Timing::kWall);
  start_timing_locks(Timing::kCpu);
  work();
  const LockTimes times = stop_timing_locks();
  report("hold_" + name + "_ms", times.longest * 1e3);
  report(name + "_holds", static_cast<double>(times.holds));
  report(name + "_holds_over_1ms", static_cast<double>(times.holds_over_1ms));
  report(name + "_s", seconds_on(Timing::kWall) - began);
}

// Half of the sessions have a time to live, and the other half a salt.
void holds(size_t blocks) {
  constexpr size_t kSessionBlocks = 50;
  constexpr size_t kPage = 500;
  constexpr uint64_t kTtlMs = 3'600'000;
  const std::string salt(16, 's');
  uint64_t skipped_ms = 0;
  Store store(settings_for(blocks, 64), [&] { return now_ms() + skipped_ms; });
  TierPort& port = store.tier_port();
  time_holds("growth", [&] {
    for (size_t one = 0; one < blocks / kSessionBlocks; ++one) {
      const Label label{std::to_string(one), one % 2 == 0 ? salt : "", one % 2 == 0 ? 0 : kTtlMs};
      put(store, keys_of(one, kSessionBlocks), 0, 64, label);
    }
  });
  check(store.counters().at("blocks") == blocks);
  // In a virtual machine, time that the host takes counts as the thread's CPU time. These holds do
  // the same small work each, so their longest shows how much of the others' is the machine's.
  time_holds("control", [&] {
    std::mutex mutex;
    std::vector<std::unique_ptr<std::array<char, 4096>>> pages;
    pages.reserve(blocks / kSessionBlocks);
    while (pages.size() < blocks / kSessionBlocks) {
      const std::lock_guard lock(mutex);
      pages.push_back(std::make_unique<std::array<char, 4096>>());
    }
  });
  time_holds("status", [&] {
    store.counters();
    store.tenant_counters();
    port.counters();
  });
  time_holds("top", [&] { store.list({}, {}, kPage); });
  time_holds("ls", [&] {
    check(store.list({.salt = salt}, {}, kPage).total == blocks / kSessionBlocks / 2);
    size_t listed = 0;
    for (GroupPosition after; listed < blocks / kSessionBlocks;) {
      const Store::Listing page = store.list({}, after, kPage);
      listed += page.groups.size();
      after = page.groups.at(page.groups.size() - 1).position;
    }
  });
  skipped_ms = kTtlMs;
  time_holds("expiry", [&] {
    while (store.counters().at("blocks") > blocks / 2) store.sweep();
  });
  time_holds("purge", [&] {
    check(port.purge({.salt = salt}) == blocks / 2);
    check(port.finish_erasure(Millis(600'000)));
  });
}

double resident_bytes() {
  size_t mapped = 0;
  size_t resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return static_cast<double>(resident * page_size());
}

// Each session is one chain, and fills one segment.
void cold_index(size_t blocks) {
  Store store({.capacity = kMiB, .max_blocks = blocks, .ghost_entries = size_t{2} << 20}, now_ms);
  TierPort& port = store.tier_port();
  const auto sessions = static_cast<SegmentId>(blocks / kPromptBlocks);
  std::vector<Row> rows(kPromptBlocks);
  std::vector<uint32_t> offsets(kPromptBlocks);
  const auto for_each_segment = [&](const std::string& name, const auto& work) {
    double spent = 0;
    start_timing_locks(Timing::kCpu);
    for (SegmentId segment = 1; segment <= sessions; ++segment) {
      const std::vector<Key> keys = keys_of(segment, kPromptBlocks);
      for (uint32_t i = 0; i < kPromptBlocks; ++i) {
        offsets[i] = i * kSmallBlock;
        rows[i] = {keys[i], keys[i > 0 ? i - 1 : 0], 0, offsets[i], 700 + i % 50, kSmallBlock};
        rows[i].has_parent = i > 0 ? 1 : 0;
      }
      const std::array origins{Origin{std::string(kSpace), {std::to_string(segment), "", 0}}};
      spent -= seconds_on(Timing::kCpu);
      work(segment, ManifestView{origins, rows});
      spent += seconds_on(Timing::kCpu);
    }
    const LockTimes times = stop_timing_locks();
    report(name + "_ns", spent / static_cast<double>(blocks) * 1e9);
    report("hold_" + name + "_ms", times.longest * 1e3);
    report(name + "_holds_over_1ms", static_cast<double>(times.holds_over_1ms));
  };
  for (SegmentId id = 1; id <= 2 * sessions; ++id) port.add_segment(id, id, Tier::kFlash);
  const double before = resident_bytes();
  for_each_segment("adopt", [&](SegmentId id, ManifestView rows) { port.adopt(id, rows); });
  report("cold_block_bytes", (resident_bytes() - before) / static_cast<double>(blocks));
  check(store.counters().at("blocks") == sessions * kPromptBlocks);
  for_each_segment("survey", [&](SegmentId id, ManifestView rows) { port.survey(id, rows); });
  for_each_segment("relocate", [&](SegmentId id, ManifestView rows) {
    port.relocate(id, rows, sessions + id, offsets);
  });
  for_each_segment("trim", [&](SegmentId, ManifestView) { port.trim(UINT64_MAX, kPromptBlocks); });
  check(store.counters().at("blocks") == 0);
}

// The store's part of a put that is written behind, and of a get of a cold block. One thread plays
// the client and the tier, and no payload moves.
void cold_path() {
  constexpr size_t kWindow = 250;
  constexpr size_t kTurns = kConversations * kPromptBlocks / kWindow;
  Store store({.capacity = 32768 * size_t{kSmallBlock}, .ghost_entries = size_t{2} << 20}, now_ms);
  TierPort& port = store.tier_port();
  port.enable();
  port.add_segment(1, 1, Tier::kFlash);
  const auto for_each_window = [&](const std::string& name, const auto& work) {
    const double began = seconds_on(Timing::kCpu);
    for (size_t one = 0; one < kConversations; ++one) {
      const std::vector<Key> keys = keys_of(one, kPromptBlocks);
      for (size_t end = kWindow; end <= keys.size(); end += kWindow) work(Keys(keys).first(end));
    }
    report(name, (seconds_on(Timing::kCpu) - began) / (kTurns * kWindow) * 1e9);
  };
  uint32_t offset = 0;
  for_each_window("written_block_ns", [&](Keys keys) {
    put(store, keys, keys.size() - kWindow, kSmallBlock, {});
    const auto batch = port.take_dirty(kGiB, kWindow, {});
    for (Row& row : batch->rows) row.offset = offset += row.length = row.size;
    port.written(*batch, 1, batch->rows);
  });
  const std::vector filled(kWindow, TierPort::Outcome::kFilled);
  for_each_window("loaded_block_ns", [&](Keys keys) {
    // Without a timeout the get does not wait, and its lease pins the blocks in any case.
    const Lease lease = store.read(kSpace, keys.last(kWindow));
    check(lease.statuses().back() == Status::kBusy);
    port.loaded(*port.take_loads(Tier::kFlash, kGiB, kWindow), filled);
  });
}

}  // namespace
}  // namespace ctxmem::bench

int main(int count, char** arguments) {
  namespace bench = ctxmem::bench;
  const std::string name = count > 1 ? arguments[1] : "";
  if (name == "turns") {
    bench::turns();
  } else if (name == "lookups") {
    bench::lookups();
  } else if (name == "holds" && count == 3) {
    bench::holds(std::stoull(arguments[2]));
  } else if (name == "cold-index" && count == 3) {
    bench::cold_index(std::stoull(arguments[2]));
  } else if (name == "cold-path") {
    bench::cold_path();
  } else {
    std::cerr
        << "usage: bench_scale turns | lookups | holds BLOCKS | cold-index BLOCKS | cold-path\n";
    return 2;
  }
}
