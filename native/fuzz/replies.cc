// A client's connection, given any answers. It must stay inside the caller's buffer.
#include <sys/mman.h>
#include <unistd.h>

#include <future>

#include "client/connection.h"
#include "fuzz/inventor.h"
#include "fuzz/loopback.h"

using namespace ctxmem;
using namespace ctxmem::wire;

constexpr size_t kArenaBytes = 4 * kKiB;

static Fd arena_file() {
  Fd file(memfd_create("fuzz", 0));
  check(ftruncate(file.get(), kArenaBytes) == 0);
  return file;
}

static void ask_something(Connection& connection, uint8_t choice) {
  const std::vector<Key> keys(3);
  const std::vector<uint32_t> sizes(keys.size(), kFuzzBlock);
  std::vector<std::byte> buffer(keys.size() * kFuzzBlock);
  const Layout layout{{{address_of(buffer.data()), kFuzzBlock, kFuzzBlock}}, {}};
  switch (choice) {
    case 0:
    case 1:
      return static_cast<void>(connection.get({"", 0, keys, {}, {choice, kFuzzBlock}}, layout, 0));
    case 2:
      return static_cast<void>(connection.fill(
          connection.reserve({"", 0, {}, true, {}, keys, sizes}), sizes, layout, 0));
    default:
      const Frame frame = receive_frame(connection.socket());
      [&]<typename... Replies>(Replies...) {
        (..., (frame.type == Replies::kType ? void(frame.as<Replies>()) : void()));
      }(Prefix{}, Presence{}, LookupOutcomes{}, wire::PlacementInfo{}, Lineage{}, Members{},
        Flushed{}, SessionResult{}, wire::Holders{}, wire::Found{}, Spaces{});
  }
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const Fd arena = arena_file();
  Inventor input(data, size);
  const bool local = input.ConsumeBool();
  std::vector<uint8_t> questions(input.below(8));
  for (uint8_t& question : questions) question = input.below(4);
  std::vector<std::byte> stream;
  if (input.seldom()) {
    input.add_frame<Welcome>(stream);
  } else {
    Welcome welcome;
    welcome.version = kNewestVersion;
    welcome.offers_arena = input.ConsumeBool();
    stream = encode(welcome);
    if (welcome.offers_arena && !input.seldom()) {
      std::ranges::copy(encode(wire::Arena{0, kArenaBytes}), back_inserter(stream));
    }
  }
  while (input.remaining_bytes() > 0 && stream.size() < 32 * kKiB) {
    input.add_frame<Blocks, wire::Arena, Leased, PutState, Done, Prefix, Presence, LookupOutcomes,
                    wire::PlacementInfo, Lineage, Members, Flushed, SessionResult, wire::Holders,
                    wire::Found, Spaces, Error>(stream);
  }

  const Address address = loopback(local).local_address();
  auto node = std::async(std::launch::async, [&] {
    Socket socket = accept_next(local);
    socket.send(stream, {}, local ? arena.get() : -1);
    shutdown(socket.fd(), SHUT_WR);
    return socket;
  });
  ClientStats stats;
  try {
    Connection connection(address, {}, {}, stats, Purpose::kMain);
    connection.use_arena(std::make_shared<ArenaSlot>());
    for (const uint8_t question : questions) ask_something(connection, question);
    node.get();
  } catch (const Broken&) {
    return 0;  // the one way for a connection to fail
  }
  return 0;
}
