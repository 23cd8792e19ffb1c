#include "tests/fake_nic.h"
#include "tests/test_store.h"

namespace ctxmem::rdma {
namespace {

constexpr QueuePair::Limits kRoomy{256, 16, kGiB};

std::vector<Move> pair_up(std::span<const Bytes> pieces,
                          std::span<const wire::RemoteRange> segments) {
  RemoteRangeCursor cursor(segments);
  std::vector<Move> moves;
  for (const Bytes piece : pieces) cursor.pair(piece, moves);
  return moves;
}

// `total` bytes of `memory`, in ranges of which some touch.
std::vector<Bytes> scatter(Bytes memory, size_t total, Random& random) {
  std::vector<Bytes> ranges;
  for (; total > 0; total -= ranges.back().size()) {
    ranges.push_back(memory.first(std::min<size_t>(total, random.between(1, 600))));
    memory = memory.subspan(ranges.back().size() + random.below(2));
  }
  return ranges;
}

std::vector<std::byte> gather(std::span<const Bytes> ranges) {
  std::vector<std::byte> bytes;
  for (const Bytes range : ranges) bytes.insert(bytes.end(), range.begin(), range.end());
  return bytes;
}

TEST(RdmaMover, MovesExactBytesWithinAnyLimits) {
  for (uint64_t seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    auto arena = payload_of(1, 16 * kKiB);
    auto client = payload_of(2, 16 * kKiB);
    const QueuePair::Limits limits{random.between(2, 9), random.between(1, 4),
                                   static_cast<uint32_t>(random.between(8, 1500))};
    FakeNic nic(arena, random.between(256, 20'000), limits);
    const size_t total = random.between(1, 8 * kKiB);
    const auto locals = scatter(arena, total, random);
    const auto remotes = scatter(client, total, random);
    const uint32_t whole = nic.expose(client).handle;
    std::vector<wire::RemoteRange> segments;
    for (const Bytes remote : remotes) {
      segments.push_back(nic.expose(remote));
      if (!random.one_in(4)) segments.back().handle = whole;
    }

    const bool push = seed % 2 == 0;
    const auto expected = gather(push ? locals : remotes);
    const auto moves = pair_up(locals, segments);
    push ? nic.connect()->push(moves, {}) : nic.connect()->pull(moves);
    EXPECT_TRUE(gather(locals) == expected && gather(remotes) == expected);
    EXPECT_LE(nic.most_in_flight, limits.depth);
    EXPECT_EQ(nic.counters.bytes, total);
  }
}

TEST(RdmaMover, ManyBlocksCostOneDoorbell) {
  std::vector<std::byte> arena(64 * 200);
  std::vector<std::byte> client(64 * 100);
  FakeNic nic(arena, kGiB, kRoomy);
  std::vector<Bytes> blocks;
  for (size_t i = 0; i < 64; ++i) blocks.push_back(Bytes(arena).subspan(200 * i, 100));
  const auto moves = pair_up(blocks, std::array{nic.expose(client)});
  const auto mover = nic.connect();
  mover->push({}, {});
  mover->push(moves, {});
  EXPECT_EQ(nic.counters.doorbells, 1U);
  EXPECT_EQ(nic.counters.requests, 64U / 16 + 1) << "the WRITEs, and a READ behind them";
  mover->pull(moves);
  EXPECT_EQ(nic.counters.doorbells, 2U);
  EXPECT_EQ(nic.counters.requests, 5U + 4);
}

TEST(RdmaMover, KeepsTheQueueFull) {
  std::vector<std::byte> arena(1000);
  std::vector<std::byte> client(1000);
  FakeNic nic(arena, kGiB, {8, 1, 10});
  nic.connect()->pull(pair_up(std::array{Bytes(arena)}, std::array{nic.expose(client)}));
  EXPECT_EQ(nic.most_in_flight, 8U);
}

TEST(RdmaMover, RelaxedMemoryIsFlushedThroughAStrictRegistration) {
  std::vector<std::byte> arena = payload_of(1, 100);
  std::vector<std::byte> client(100);
  FakeNic nic(arena, kGiB, kRoomy);
  const auto moves =
      pair_up(std::array{Bytes(arena)}, std::array{nic.expose(client, Ordering::kRelaxed)});
  nic.connect()->push(moves, {});
  EXPECT_NE(client, arena);
  nic.connect()->push(moves, nic.expose(Bytes(client).first(1)));
  EXPECT_EQ(client, arena);
}

TEST(RdmaMover, AProbeIsInPlaceOnReturn) {
  FakeNic nic({}, kGiB, kRoomy);
  uint64_t target = 0;
  nic.connect()->probe(nic.expose(std::as_writable_bytes(std::span(&target, 1))),
                       0x0102030405060708);
  EXPECT_EQ(target, 0x0102030405060708U);
}

TEST(RdmaMover, DestroysItsQueuePairBeforeAFailureLeaves) {
  std::vector<std::byte> arena(60);
  std::vector<std::byte> client(60);
  for (int call = 0; call < 6; ++call) {  // three chains, each posted and awaited
    FakeNic nic(arena, kGiB, {4, 1, 10});
    const auto moves = pair_up(std::array{Bytes(arena)}, std::array{nic.expose(client)});
    const auto mover = nic.connect();
    nic.calls_until_failure = call;
    EXPECT_THROW(mover->pull(moves), Refusal);
    EXPECT_EQ(nic.queue_pairs, 0);
  }
}

TEST(RdmaMover, ATinyStoreInConstantReuseGivesExactBytesOrAMiss) {
  TestStore store(6);
  FakeNic nic(store.memory(), 2048, {4, 2, 500});
  std::vector<std::byte> client(2 * kBlock);
  const std::array segments{nic.expose(client)};
  auto mover = nic.connect();
  Random random(5);
  int hits = 0;
  int failures = 0;
  for (int step = 0; step < 3000; ++step) {
    const uint64_t number = random.below(12);
    const auto keys = keys_from(number, 1);
    const auto payload = payload_of(number, 300 + 131 * number);
    nic.calls_until_failure = static_cast<int>(random.below(20));
    try {
      if (random.one_in(2)) {
        std::ranges::copy(payload, client.begin());
        Reservation reservation =
            store.begin(keys, {.size = static_cast<uint32_t>(payload.size())});
        mover->pull(pair_up(reservation.all_pieces(), segments));
        store.commit(reservation);
      } else if (const Lease lease = store.read(kSpace, keys); lease.statuses()[0] == Status::kOk) {
        mover->push(pair_up(lease.all_pieces(), segments), {});
        ASSERT_EQ(std::memcmp(client.data(), payload.data(), payload.size()), 0);
        ++hits;
      }
    } catch (const Refusal&) {
      ASSERT_EQ(nic.queue_pairs, 0);
      mover = nic.connect();
      ++failures;
    }
    std::memset(client.data(), 0xee, client.size());
  }
  EXPECT_GT(hits, 100);
  EXPECT_GT(failures, 100);
  store.expect_no_leak();
}

TEST(RemoteRangeCursor, SkipsAcrossSegmentsAndRefusesToRunPastThem) {
  std::array<std::byte, 4> local{};
  const std::array<wire::RemoteRange, 3> segments{{{1, 3, 100}, {2, 0, 200}, {3, 6, 300}}};
  RemoteRangeCursor cursor(segments);
  std::vector<Move> moves;
  cursor.skip(5);
  cursor.pair(local, moves);
  ASSERT_EQ(moves.size(), 1U);
  EXPECT_EQ(moves[0].handle, 3U);
  EXPECT_EQ(moves[0].address, 302U);
  EXPECT_THROW(cursor.skip(1), Refusal);
}

}  // namespace
}  // namespace ctxmem::rdma
