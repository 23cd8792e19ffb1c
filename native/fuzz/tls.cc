// TLS records, with any bytes in place of some: what is delivered is a prefix of what was sent.
#include "fuzz/inventor.h"
#include "wire/tls_records.h"

using namespace ctxmem;
using Buffer = std::vector<std::byte>;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Inventor input(data, size);
  const TlsKeys keys{"AES-128-GCM", "SHA256", std::vector<uint8_t>(32), std::vector<uint8_t>(32)};
  TlsRecords sender(keys, 1 + input.below(4));
  Buffer sent;
  Buffer wire;
  for (int pieces = input.below(8); pieces > 0; --pieces) {
    Buffer piece(input.ConsumeIntegralInRange<size_t>(1, 20 * kKiB), input.any<std::byte>());
    piece.resize(sender.seal(piece));
    sent.insert(sent.end(), piece.begin(), piece.end());
    if (input.seldom()) std::ranges::copy(input.ConsumeBytes<std::byte>(64), back_inserter(wire));
    std::ranges::copy(sender.take_output(), back_inserter(wire));
    if (input.seldom()) wire.resize(input.ConsumeIntegralInRange<size_t>(0, wire.size()));
  }

  TlsRecords receiver(keys);
  ConstBytes expected = sent;
  const auto chunk = input.ConsumeIntegralInRange<size_t>(64, 32 * kKiB);
  Buffer plain(input.ConsumeIntegralInRange<size_t>(64, 32 * kKiB));
  try {
    for (ConstBytes left = wire; !left.empty();) {
      const Bytes room = receiver.input_room();
      const size_t taken = std::min({room.size(), left.size(), chunk});
      check(taken > 0);
      std::ranges::copy(std::exchange(left, left.subspan(taken)).first(taken), room.begin());
      receiver.add_input(taken);
      while (const size_t opened = receiver.open(plain)) {
        check(opened <= expected.size() && std::memcmp(plain.data(), expected.data(), opened) == 0);
        expected = expected.subspan(opened);
      }
    }
  } catch (const Broken&) {
    return 0;  // the one way for it to fail
  }
  return 0;
}
