// A node's connection, over TCP or shared memory, given any frames.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "fuzz/inventor.h"
#include "fuzz/loopback.h"
#include "server/server_connection.h"

using namespace ctxmem;
using namespace ctxmem::wire;

static Fd shared_memory() {
  Fd file(memfd_create("fuzz", MFD_ALLOW_SEALING));
  check(ftruncate(file.get(), 4 * kKiB) == 0 && fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK) == 0);
  return file;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const Fd memory = shared_memory();
  Inventor input(data, size);
  const bool local = input.ConsumeBool();
  uint64_t now_ms = 0;
  Store store({.capacity = 4 * size_t{kFuzzBlock},
               .max_blocks = 24,
               .pin_quota = kFuzzBlock,
               .tenant_of = Namespace::tenant_in,
               .ghost_entries = 8},
              [&] { return now_ms += 10; });
  Services services(store, {});

  std::vector<std::byte> stream;
  const auto add = [&](const auto& message) {
    std::ranges::copy(encode(message), back_inserter(stream));
  };
  if (input.seldom()) {
    input.add_frame<Hello>(stream);
  } else {
    const auto anyone = services.authenticator.by_token("");
    add(Hello{.token = local ? Authenticator::ticket(*anyone, Authenticator::kAnyProcess) : ""});
    if (local) add(Share{0, false});
  }
  while (input.remaining_bytes() > 0 && stream.size() < 32 * kKiB) {
    input.add_frame<wire::Put, Fill, Commit, Get, Open, Part, Lookup, Exists, Peek, Seek, Place,
                    Trace, OutcomeReport, Flush, SessionRequest, Share, Unshare, RdmaConnect, Probe,
                    Roster, Map, wire::Lease, Release, Validate, Resolve, Advertise, Find,
                    ListSpaces, Error>(stream);
  }

  Socket client = Socket::connect(loopback(local).local_address(), {});
  Socket accepted = accept_next(local);
  client.send(stream, {}, local ? memory.get() : -1);
  shutdown(client.fd(), SHUT_WR);
  const auto admit = [](const Authenticator::Principal&, Purpose) {};
  for (ServerConnection connection(std::move(accepted), services, admit); connection.serve();) {
  }
  const Store::Counters left = store.counters();
  check(left.at("pins") == 0 && left.at("dram_reserved_bytes") == 0);
  return 0;
}
