// Real clients against a real server, so that the sanitizers see both ends.
#include "client/client.h"

#include <latch>

#include "client/get.h"
#include "server/server.h"
#include "tests/test_store.h"

namespace ctxmem {
namespace {

TEST(Clients, MoreOfThemThanConnectionsAllGetTheirOwnBytes) {
  constexpr size_t kClients = 6;
  constexpr size_t kBlocks = 4;
  const std::string space = wire::Namespace{kBlock, 1, "m", "u8", "", "", ""}.encode();
  TestStore store(kClients * kBlocks);
  Server server(store,
                {.host = "127.0.0.1", .max_connections = 2, .stall_timeout = Millis(60'000)});
  server.start(0, 0);

  std::latch served(kClients);
  const auto visit = [&](size_t number) {
    ClientSettings settings;
    settings.endpoints = {{"127.0.0.1", server.port()}};
    settings.transport = number % 2 == 0 ? Transport::kShm : Transport::kTcp;
    settings.timeout = Millis(60'000);
    Client client(settings);
    const Call::Target target{space, kBlock, keys_from(number * kBlocks, kBlocks),
                              Steady::time_point::max()};
    const auto layout_of = [](std::vector<std::byte>& memory) {
      return Layout{{{address_of(memory.data()), kBlock, kBlock}}, {}};
    };
    std::vector<std::byte> sent = payload_of(number, kBlocks * kBlock);
    client.run(std::make_shared<PutCall>(target, layout_of(sent),
                                         PutCall::Options{{}, false, {}, {}}, client.durability,
                                         client.inflight_puts));
    std::array<std::vector<std::byte>, 8> received;
    std::vector<std::shared_ptr<Call>> gets;
    for (std::vector<std::byte>& memory : received) {
      memory.resize(sent.size());
      client.submit(gets.emplace_back(std::make_shared<GetCall>(target, layout_of(memory), 0)));
    }
    for (size_t i = 0; i < gets.size(); ++i) {
      gets[i]->wait_until(Steady::time_point::max());
      EXPECT_EQ(gets[i]->statuses(), std::vector(kBlocks, Status::kOk));
      EXPECT_EQ(received[i], sent);
    }
    // The client stays connected until all are served, so the others get in only by eviction.
    served.arrive_and_wait();
  };
  std::vector<std::thread> threads;
  for (size_t number = 0; number < kClients; ++number) threads.emplace_back(visit, number);
  for (std::thread& thread : threads) thread.join();
  EXPECT_GE(server.counters().at("evicted_connections_total"), kClients - 2);
  EXPECT_EQ(server.counters().at("get_mapped_bytes_total"), kClients / 2 * 8 * kBlocks * kBlock);
}

}  // namespace
}  // namespace ctxmem
