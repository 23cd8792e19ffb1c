#include "wire/tls_records.h"

#include <gtest/gtest.h>

#include "tests/support.h"

namespace ctxmem {
namespace {

using Stream = std::vector<std::byte>;

TlsKeys keys(uint8_t sending, uint8_t receiving) {
  return {"AES-128-GCM", "SHA256", std::vector(32, sending), std::vector(32, receiving)};
}

Stream seal_in_pieces(const Stream& plain, Random& random, uint64_t records_per_key) {
  TlsRecords sender(keys(1, 2), records_per_key);
  Stream wire;
  for (ConstBytes left = plain; !left.empty();) {
    const size_t size = std::min<size_t>(left.size(), random.between(1, 1 << random.below(20)));
    const size_t taken = sender.seal(left.first(size));
    left = left.subspan(taken);
    if (left.empty() || taken < size) std::ranges::copy(sender.take_output(), back_inserter(wire));
  }
  return wire;
}

// What it has delivered stays in `plain` if it throws.
void open_in_pieces(ConstBytes wire, Random& random, Stream& plain) {
  TlsRecords receiver(keys(2, 1));
  for (;;) {
    Stream piece(random.between(1, 1 << random.below(17)));
    piece.resize(receiver.open(piece));
    plain.insert(plain.end(), piece.begin(), piece.end());
    if (!piece.empty()) continue;
    if (wire.empty()) return;
    const Bytes room = receiver.input_room();
    const size_t size =
        std::min({room.size(), wire.size(), random.between(1, 1 << random.below(20))});
    ASSERT_GT(size, 0U);
    std::ranges::copy(wire.first(size), room.begin());
    receiver.add_input(size);
    wire = wire.subspan(size);
  }
}

TEST(TlsRecords, CarryAStreamHoweverItIsCutAndRekeyed) {
  for (uint64_t seed = 0; seed < 12; ++seed) {
    Random random(seed);
    const Stream plain = payload_of(seed, random.between(1, kMiB));
    Stream received;
    open_in_pieces(seal_in_pieces(plain, random, seed % 2 == 0 ? 3 : 1000), random, received);
    ASSERT_TRUE(received == plain) << seed;
  }
}

TEST(TlsRecords, DeliverNothingFromAChangedByteOn) {
  const Stream plain = payload_of(1, 300);
  Random random(1);
  const Stream wire = seal_in_pieces(plain, random, 2);
  for (size_t at = 0; at < wire.size(); ++at) {
    Stream changed = wire;
    changed[at] ^= std::byte{1};
    Stream received;
    try {
      open_in_pieces(changed, random, received);  // a longer length only makes it wait
    } catch (const Untrusted&) {
      EXPECT_LT(received.size(), at + 1);
    }
    ASSERT_LT(received.size(), plain.size()) << at;
    ASSERT_TRUE(std::equal(received.begin(), received.end(), plain.begin())) << at;
  }
}

TEST(TlsRecords, RefuseARecordThatIsReplayed) {
  Random random(1);
  Stream wire = seal_in_pieces(payload_of(1, 1), random, 1000);
  wire.resize(2 * wire.size());
  std::ranges::copy(std::span(wire).first(wire.size() / 2), &wire[wire.size() / 2]);
  Stream received;
  EXPECT_THROW(open_in_pieces(wire, random, received), Untrusted);
  EXPECT_EQ(received.size(), 1U);
}

}  // namespace
}  // namespace ctxmem
