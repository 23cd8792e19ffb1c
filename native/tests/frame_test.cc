#include <gtest/gtest.h>

#include <algorithm>

#include "tests/support.h"
#include "wire/messages.h"

namespace ctxmem::wire {
namespace {

std::vector<std::byte> unhex(std::string text) {
  std::erase(text, ' ');
  std::vector<std::byte> bytes;
  for (size_t at = 0; at < text.size(); at += 2) {
    bytes.push_back(static_cast<std::byte>(std::stoi(text.substr(at, 2), nullptr, 16)));
  }
  return bytes;
}

bool refused(const auto& action) {
  try {
    action();
    return false;
  } catch (const Refusal&) {
    return true;
  }
}

struct Sample {
  std::vector<std::byte> encoded;
  std::string golden;
  std::vector<std::byte> (*recode)(const Frame&);

  template <typename Message>
  Sample(const Message& message, std::string hex)
      : encoded(encode(message)),
        golden(std::move(hex)),
        recode([](const Frame& frame) { return encode(frame.as<Message>()); }) {}

  Frame frame() const {
    return {static_cast<Type>(encoded[2]), {encoded.begin() + sizeof(Header), encoded.end()}};
  }
};

// Deployed clients send these bytes: a change here needs a new protocol version.
std::vector<Sample> samples() {
  const std::string key = " 0900000000000000 0000000000000000 ";
  const std::vector keys{key_of(9)};
  const RemoteRange remote{1, 2, 3};
  const std::string range = " 01000000 02000000 0300000000000000";
  return {
      {Error{Refusal::kLimit, "no"}, "4358 0000 06000000 0300 0200 6e6f"},
      {Hello{1, 2, "t"}, "4358 0100 07000000 0100 0200 0100 74"},
      {Welcome{1, 7, 4, 7421, 7422, true, "s", "t", "p", true, {}},
       "4358 0200 29000000 0100 0700000000000000 0400 fd1c fe1c 01 0100 73 0100 74 0100 70 01"
       "0000 0000 0000 0000 00000000 0000"},
      {Lookup{"s", keys}, "4358 0300 17000000 0100 73 01000000" + key},
      {Prefix{5}, "4358 0400 04000000 05000000"},
      {Exists{"s", keys}, "4358 0500 17000000 0100 73 01000000" + key},
      {Presence{{Status::kOk, Status::kMissing}}, "4358 0600 06000000 02000000 00 01"},
      {Get{"s", 1000, keys, {remote}, {5, 6}}, "4358 0700 37000000 0100 73 e8030000 01000000" +
                                                   key + "01000000" + range + "05000000 06000000"},
      {Open{"s", 1000, keys, {5, 6}},
       "4358 1400 23000000 0100 73 e8030000 01000000" + key + "05000000 06000000"},
      {Part{remote}, "4358 1500 10000000" + range},
      {Peek{"s", keys}, "4358 1600 17000000 0100 73 01000000" + key},
      {Blocks{{Status::kOk}, {4}}, "4358 0800 0f000000 01000000 00 01000000 04000000 0000"},
      {Put{"s", 1000, {"a", "b", 6}, true, {}, keys, {4}},
       "4358 0900 36000000 0100 73 e8030000 0100 61 0100 62 0600000000000000 01 00000000 01000000" +
           key + "01000000 04000000"},
      {PutState{{1, 2}, {Status::kFull, Status::kTooLarge, Status::kBusy, Status::kWanted}},
       "4358 0a00 18000000 0100000000000000 0200000000000000 04000000 02 03 04 ff"},
      {Fill{true, {remote}}, "4358 0b00 17000000 01 01000000" + range + "0000"},
      {Commit{}, "4358 0c00 00000000"},
      {Flush{1000, 2}, "4358 0d00 0c000000 e8030000 0200000000000000"},
      {Flushed{FlushState::kProgressing, 3}, "4358 0e00 09000000 02 0300000000000000"},
      {Share{2, true}, "4358 0f00 05000000 02000000 01"},
      {Unshare{2}, "4358 1000 04000000 02000000"},
      {RdmaConnect{Fabric::kRoceV2, {9}, 1, 17, 0x123456, 1024, 16, kGiB},
       "4358 1100 22000000 02" + key + "0100 11000000 56341200 0004 10 00000040"},
      {Probe{remote}, "4358 1200 10000000" + range},
      {Done{}, "4358 1300 00000000"},
      {Seek{"s", keys, true}, "4358 1900 18000000 0100 73 01000000" + key + "01"},
      {LookupOutcomes{{LookupOutcome::kFlash, LookupOutcome::kNeverStored}},
       "4358 2000 06000000 02000000 02 0b"},
      {OutcomeReport{{{7}}}, "4358 2100 60000000 07" + std::string(190, '0')},
      {Place{"s", keys}, "4358 1a00 17000000 0100 73 01000000" + key},
      {PlacementInfo{{{Status::kWanted}, 2, 3, 4, 5, true}},
       "4358 1b00 22000000 01000000 ff 02000000 0300000000000000 0400000000000000"
       "0500000000000000 01"},
      {Trace{"s", keys, 7}, "4358 1c00 1b000000 0100 73 01000000" + key + "07000000"},
      {Lineage{{BlockRun{{{"a", "b", 6}, true, {}, keys, {4}}}}},
       "4358 1d00 33000000 01000000 0100 61 0100 62 0600000000000000 01 00000000 01000000" + key +
           "01000000 04000000"},
      {Validate{"s", keys}, "4358 2700 17000000 0100 73 01000000" + key},
      {Versions{{5}}, "4358 2800 0c000000 01000000 0500000000000000"},
      {Crowded{}, "4358 2900 00000000"},
      {Roster{}, "4358 1e00 00000000"},
      {Members{{"a", 1}, {}, {{"b", 2}}, 3},
       "4358 1f00 14000000 0100 61 0100 0000 0000 01000000 0100 62 0200 0300"},
  };
}

TEST(Frames, HaveTheirGoldenBytes) {
  for (const Sample& sample : samples()) {
    EXPECT_EQ(sample.encoded, unhex(sample.golden)) << sample.golden;
    EXPECT_EQ(sample.recode(sample.frame()), sample.encoded) << sample.golden;
  }
}

TEST(Frames, EveryTruncationIsRefused) {
  for (const Sample& sample : samples()) {
    for (Frame frame = sample.frame(); !frame.body.empty();) {
      frame.body = {frame.body.begin(), frame.body.end() - 1};
      EXPECT_THROW(sample.recode(frame), Refusal) << sample.golden;
    }
  }
}

TEST(Frames, TrailingFieldsFollowThoseOfTheFirstRelease) {
  const auto added = [](const auto& before, const auto& after) {
    const auto bytes = encode(after);
    const Frame frame{after.kType, {bytes.begin() + sizeof(Header), bytes.end()}};
    EXPECT_EQ(encode(frame.template as<std::decay_t<decltype(after)>>()), bytes);
    return std::vector(bytes.begin() + std::ssize(encode(before)), bytes.end());
  };
  EXPECT_EQ(added(Get{}, Get{"", 0, {}, {}, {}, SpanOf::kStored, {1, 2, 3}}),
            unhex("00000000 01000000 02000000 0300000000000000"));
  EXPECT_EQ(added(Lease{}, Lease{"", 0, {}, {}, SpanOf::kUnpacked}), unhex("01000000"));
  wire::Put replicated;
  replicated.replicated = true;
  EXPECT_EQ(added(wire::Put{}, replicated), unhex("01"));
  Welcome welcome;
  welcome.extended = true;
  welcome.fabric = {106, 3, 0x8001, 18, true};
  welcome.ports = {{1, Fabric::kRoceV2, {9}}};
  EXPECT_EQ(added(Welcome{}, welcome),
            unhex("00 01 6a 03 0180 12 01 01000000 01 02 0900000000000000 0000000000000000"));
}

TEST(Frames, OnlyTheGreetingMayGrow) {
  for (const Sample& sample : samples()) {
    Frame frame = sample.frame();
    frame.body.resize(frame.body.size() + (frame.type == Type::kPut ? 2 : 1));  // past `replicated`
    EXPECT_EQ(refused([&] { sample.recode(frame); }),
              frame.type != Type::kHello && frame.type != Type::kWelcome)
        << sample.golden;
  }
}

TEST(Frames, GarbageIsRefusedOrDecodedWithinItsBounds) {
  Random random(6);
  for (const Sample& sample : samples()) {
    for (int round = 0; round < 300; ++round) {
      Frame frame = sample.frame();
      if (random.one_in(3)) frame.body = payload_of(round, random.below(80));
      for (std::byte& byte : frame.body) {
        if (random.one_in(12)) byte = static_cast<std::byte>(random.below(256));
      }
      refused([&] { EXPECT_LE(sample.recode(frame).size(), sizeof(Header) + frame.body.size()); });
    }
  }
}

Refusal refusal_of(const std::string& hex) {
  SocketPair sockets;
  sockets.near.send(unhex(hex));
  try {
    receive<Done>(sockets.far);
  } catch (const Refusal& refusal) {
    return refusal;
  }
  return {{}, "accepted"};
}

TEST(Frames, ABadHeaderIsRefusedBeforeItsBodyIsRead) {
  EXPECT_EQ(refusal_of("4745 1300 10000000").code(), Refusal::kMalformed);
  EXPECT_EQ(refusal_of("4358 1300 01004000").code(), Refusal::kLimit);
  EXPECT_EQ(refusal_of("4358 6300 00000000").code(), Refusal::kMalformed);
}

TEST(Frames, AnErrorArrivesAsAPrintableRefusal) {
  const Refusal refusal = refusal_of("4358 0000 08000000 0200 0400 6e 0a ff 6f");
  EXPECT_EQ(refusal.code(), Refusal::kVersion);
  EXPECT_STREQ(refusal.what(), "n??o");
}

TEST(Namespace, HasItsGoldenBytesAndLimits) {
  const auto encoded = [](uint32_t block_bytes, const std::string& group) {
    return Namespace{block_bytes, 2, "m", "d", "l", "s", group}.encode();
  };
  const std::string space = encoded(4, "g");
  EXPECT_TRUE(std::ranges::equal(std::as_bytes(std::span(space)),
                                 unhex("04000000 02000000 01006d 010064 01006c 010073 010067")));
  EXPECT_EQ(Namespace::decode(encoded(kGiB, std::string(1024, 'g'))).block_bytes, kGiB);
  for (const std::string& bad :
       {encoded(0, ""), encoded(kGiB + 1, ""), encoded(4, std::string(1025, 'g')), space + "x",
        space.substr(0, space.size() - 1)}) {
    EXPECT_THROW(Namespace::decode(bad), Refusal);
  }
}

}  // namespace
}  // namespace ctxmem::wire
