#include "server/server.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/test_store.h"

namespace ctxmem {
namespace {

using Statuses = std::vector<Status>;

class ServerTest : public testing::Test {
 protected:
  ServerTest() { server_.start(0, 0); }

  Socket dial() {
    return Socket::connect(Address::resolve("127.0.0.1", server_.port())[0], {Millis(30'000)});
  }
  Socket tcp_connection() {
    Socket connection = dial();
    welcome_ = ask<wire::Welcome>(connection, wire::Hello{});
    return connection;
  }
  Socket shm_connection(const Fd& file) {
    tcp_connection();
    Socket connection = Socket::connect(Address::local(welcome_.shm_socket), {Millis(30'000)});
    ask<wire::Welcome>(connection, wire::Hello{.token = welcome_.shm_ticket});
    connection.send(wire::encode(wire::Share{1, false}), {}, file.get());
    wire::receive<wire::Done>(connection);
    return connection;
  }

  static Fd memory_file(int seals) {
    Fd file(memfd_create("test", MFD_ALLOW_SEALING));
    EXPECT_EQ(ftruncate(file.get(), 64 * kKiB), 0);  // whole pages, for QEMU
    EXPECT_EQ(fcntl(file.get(), F_ADD_SEALS, seals), 0);
    return file;
  }

  template <typename Reply>
  static Reply ask(Socket& connection, const auto& request, const auto&... payload) {
    wire::send(connection, request, payload...);
    return wire::receive<Reply>(connection);
  }
  static int refusal_of(Socket connection, const auto& request) {
    wire::send(connection, request);
    try {
      wire::receive_frame(connection);
    } catch (const Refusal& refusal) {
      return refusal.code();
    }
    return 0;
  }

  wire::Put put_of(uint64_t first, const std::vector<uint32_t>& sizes) const {
    return {space_, 0, {}, true, {}, keys_from(first, sizes.size()), sizes};
  }

  const std::string space_ = wire::Namespace{kBlock, 1, "m", "u8", "", "", ""}.encode();
  TestStore store_{8};
  Server server_{store_, {.host = "127.0.0.1"}};
  wire::Welcome welcome_;
};

TEST_F(ServerTest, TcpCarriesOnlyWantedAndFoundBytes) {
  Socket connection = tcp_connection();
  auto payload = payload_of(1, 30);
  ask<wire::PutState>(connection, put_of(1, {10}));
  ask<wire::PutState>(connection, wire::Fill{}, std::array{Bytes(payload).first(10)});
  EXPECT_EQ(ask<wire::PutState>(connection, put_of(1, {10, 20})).statuses,
            (Statuses{Status::kOk, Status::kWanted}));
  ask<wire::PutState>(connection, wire::Fill{}, std::array{Bytes(payload).last(20)});

  EXPECT_EQ(ask<wire::Blocks>(connection, wire::Get{space_, 0, keys_from(0, 3), {}}).sizes,
            (std::vector<uint32_t>{0, 10, 20}));
  std::vector<std::byte> received(30);
  connection.receive(received);
  EXPECT_EQ(received, payload);
  EXPECT_EQ(ask<wire::Prefix>(connection, wire::Lookup{space_, keys_from(1, 3)}).count, 2U);
}

TEST_F(ServerTest, SharedMemoryIsPackedForAFillAndStridedForAGet) {
  const Fd file = memory_file(F_SEAL_SHRINK);
  const auto payload = payload_of(1, 30);
  ASSERT_EQ(pwrite(file.get(), payload.data(), 30, 0), 30);
  Socket connection = shm_connection(file);
  ask<wire::PutState>(connection, put_of(1, {10, 20}));
  ask<wire::Done>(connection, wire::Fill{true, {{1, 30, 0}}});
  EXPECT_EQ(store_.lookup(space_, keys_from(1, 2)), 0U);
  EXPECT_EQ(ask<wire::PutState>(connection, wire::Commit{}).statuses, Statuses(2, Status::kOk));

  ask<wire::Blocks>(connection, wire::Get{space_, 0, keys_from(0, 3), {{1, 3 * kBlock, 0}}});
  std::vector<std::byte> received(30);
  ASSERT_EQ(pread(file.get(), received.data(), 10, kBlock), 10);
  ASSERT_EQ(pread(file.get(), &received[10], 20, 2 * kBlock), 20);
  EXPECT_EQ(received, payload);
}

TEST_F(ServerTest, AClientThatDiesInsideAPutStoresNothing) {
  {
    Socket connection = tcp_connection();
    auto payload = payload_of(1, kBlock + 1);
    ask<wire::PutState>(connection, put_of(1, {kBlock, kBlock}));
    wire::send(connection, wire::Fill{}, std::array{Bytes(payload)});
  }
  // It needs the whole arena, so it waits until the node has noticed.
  EXPECT_EQ(store_.put(keys_from(9, 1), {.size = 8 * kBlock, .timeout = Millis(30'000)}), 1U);
  EXPECT_EQ(store_.counter("put_stored_blocks_total"), 1U);
}

TEST_F(ServerTest, StalledClientsDelayNeitherOthersNorStop) {
  std::vector<Socket> stalled;
  for (unsigned i = 0; i < std::min(usable_cores(), 64U) + 2; ++i) {
    ask<wire::PutState>(stalled.emplace_back(tcp_connection()), put_of(i, {1}));
  }
  server_.stop();
  EXPECT_EQ(server_.counters().at("stalled_clients_total"), 0U);
  store_.expect_no_leak();
}

TEST_F(ServerTest, ABadRequestEndsOnlyItsConnection) {
  Socket bystander = tcp_connection();
  EXPECT_EQ(refusal_of(dial(), wire::Lookup{space_, {}}), Refusal::kMalformed);
  EXPECT_EQ(refusal_of(dial(), wire::Hello{2, 3, ""}), Refusal::kVersion);
  EXPECT_EQ(refusal_of(tcp_connection(), wire::Commit{}), Refusal::kMalformed);
  EXPECT_EQ(refusal_of(tcp_connection(), wire::Share{}), Refusal::kMalformed);
  EXPECT_EQ(refusal_of(tcp_connection(), wire::RdmaConnect{}), Refusal::kTransport);
  EXPECT_EQ(refusal_of(tcp_connection(), put_of(1, {0})), Refusal::kMalformed);
  EXPECT_EQ(refusal_of(tcp_connection(), put_of(1, {kBlock + 1})), Refusal::kMalformed);
  EXPECT_EQ(refusal_of(tcp_connection(), wire::Get{space_, 0, keys_from(0, 4097), {}}),
            Refusal::kLimit);
  EXPECT_THROW(shm_connection(memory_file(0)), Refusal);
  for (const wire::RemoteRange outside :
       {wire::RemoteRange{2, 8, 0}, {1, 8, kMiB}, {1, 8, UINT64_MAX - 3}}) {
    EXPECT_EQ(refusal_of(shm_connection(memory_file(F_SEAL_SHRINK)), wire::Probe{outside}),
              Refusal::kMalformed);
  }
  EXPECT_EQ(ask<wire::Prefix>(bystander, wire::Lookup{space_, {}}).count, 0U);
}

TEST_F(ServerTest, ANewerClientGetsTheNodesVersion) {
  Socket connection = dial();
  EXPECT_EQ(ask<wire::Welcome>(connection, wire::Hello{1, 99, ""}).version, wire::kNewestVersion);
}

}  // namespace
}  // namespace ctxmem
