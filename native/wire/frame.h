// Frames, and the field encoding inside them. docs/protocol.md is the specification.
//
// A connection carries one request at a time, so frames need no request ids, and closing the
// connection takes the place of a frame that cancels.
#pragma once

#include <cstring>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "wire/socket.h"

namespace ctxmem::wire {

constexpr uint16_t kMagic = 0x5843;  // "CX"
constexpr size_t kMaxBody = 4 * kMiB;
constexpr size_t kMaxHello = 4 * kKiB;
constexpr size_t kPayloadAlignment = 64;

// In the specification, kSessionRequest is called SESSION, kPlacementInfo is PLACEMENT, and
// kOutcomeReport is REPORT.
enum class Type : uint16_t {
  kError = 0,
  kHello = 1,
  kWelcome = 2,
  kLookup = 3,
  kPrefix = 4,
  kExists = 5,
  kPresence = 6,
  kGet = 7,
  kBlocks = 8,
  kPut = 9,
  kPutState = 10,
  kFill = 11,
  kCommit = 12,
  kFlush = 13,
  kFlushed = 14,
  kShare = 15,
  kUnshare = 16,
  kRdmaConnect = 17,
  kProbe = 18,
  kDone = 19,
  kOpen = 20,
  kPart = 21,
  kPeek = 22,
  kSessionRequest = 23,
  kSessionResult = 24,
  kSeek = 25,
  kPlace = 26,
  kPlacementInfo = 27,
  kTrace = 28,
  kLineage = 29,
  kRoster = 30,
  kMembers = 31,
  kOutcomes = 32,
  kOutcomeReport = 33,
  kMap = 34,
  kArena = 35,
  kLease = 36,
  kLeased = 37,
  kRelease = 38,
  kValidate = 39,
  kVersions = 40,
  kCrowded = 41,
  kResolve = 42,
  kHolders = 43,
  kAdvertise = 44,
  kFind = 45,
  kFound = 46,
  kListSpaces = 47,
  kSpaces = 48,
};

struct Header {
  uint16_t magic;
  Type type;
  uint32_t length;
};

template <typename T>
concept Plain = std::has_unique_object_representations_v<T> && !std::is_same_v<T, bool> &&
                !requires { T::kComposite; };

// A part of a message with fields of its own.
template <typename T>
concept Composite = T::kComposite;
constexpr size_t kMaxComposites = 2048;  // in a list

// A message lists its fields once, in `fields(self, io)`. Writer and Reader both walk that list.
class Writer {
 public:
  template <typename... Fields>
  void operator()(const Fields&... fields) {
    (write(fields), ...);
  }
  // A message's last fields, which the first release lacks. Those at the end that have their
  // default values are left out.
  template <typename First, typename... Rest>
  void trailing(const First& first, const Rest&... rest) {
    if (first == First{} && ((rest == Rest{}) && ...)) return;
    write(first);
    if constexpr (sizeof...(rest) > 0) trailing(rest...);
  }
  std::vector<std::byte> bytes;

 private:
  void append(ConstBytes more) { bytes.insert(bytes.end(), more.begin(), more.end()); }
  template <Plain T>
  void write(const T& value) {
    append(std::as_bytes(std::span(&value, 1)));
  }
  void write(bool value) { write(static_cast<uint8_t>(value)); }
  void write(const std::string& text) {
    write(static_cast<uint16_t>(text.size()));
    append(std::as_bytes(std::span(text)));
  }
  template <Plain T>
  void write(const std::vector<T>& list) {
    write(static_cast<uint32_t>(list.size()));
    append(std::as_bytes(std::span(list)));
  }
  template <Composite T>
  void write(const T& value) {
    T::fields(value, *this);
  }
  template <Composite T>
  void write(const std::vector<T>& list) {
    write(static_cast<uint32_t>(list.size()));
    for (const T& item : list) write(item);
  }
};

class Reader {
 public:
  explicit Reader(ConstBytes bytes) : left_(bytes) {}

  template <typename... Fields>
  void operator()(Fields&... fields) {
    (read(fields), ...);
  }
  void trailing(auto&... fields) { ((finished() ? void() : read(fields)), ...); }
  bool finished() const { return left_.empty(); }
  ConstBytes rest() const { return left_; }
  void skip_text() {
    uint16_t size = 0;
    read(size);
    take(size);
  }

 private:
  ConstBytes take(size_t size) {
    if (size > left_.size()) throw Refusal(Refusal::kMalformed, "a frame ends inside a field");
    return std::exchange(left_, left_.subspan(size)).first(size);
  }
  template <Plain T>
  void read(T& value) {
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
  }
  void read(bool& value) { value = take(1)[0] != std::byte{0}; }
  void read(std::string& text) {
    uint16_t size = 0;
    read(size);
    text.assign(reinterpret_cast<const char*>(take(size).data()), size);
  }
  template <Plain T>
  void read(std::vector<T>& list) {
    uint32_t count = 0;
    read(count);
    const ConstBytes items = take(size_t{count} * sizeof(T));
    list.resize(count);
    if (count > 0) std::memcpy(list.data(), items.data(), items.size());
  }
  template <Composite T>
  void read(T& value) {
    T::fields(value, *this);
  }
  template <Composite T>
  void read(std::vector<T>& list) {
    uint32_t count = 0;
    read(count);
    if (count > kMaxComposites) throw Refusal(Refusal::kLimit, "a list is too long");
    list.resize(count);
    for (T& item : list) read(item);
  }

  ConstBytes left_;
};

template <typename Message>
std::vector<std::byte> encode(const Message& message) {
  Writer writer;
  writer(Header{});
  Message::fields(message, writer);
  const Header header{kMagic, Message::kType,
                      static_cast<uint32_t>(writer.bytes.size() - sizeof(Header))};
  std::memcpy(writer.bytes.data(), &header, sizeof header);
  return std::move(writer.bytes);
}

struct Frame {
  Type type;
  std::vector<std::byte> body;

  // Throws Refusal if the frame is anything else.
  template <typename Message>
  Message as() const {
    if (type != Message::kType) {
      throw Refusal(Refusal::kMalformed,
                    "unexpected frame type " + std::to_string(static_cast<int>(type)));
    }
    Message message;
    Reader reader(body);
    Message::fields(message, reader);
    // The greeting comes before a version is agreed, so later releases may only add to its end.
    if (!reader.finished() && type != Type::kHello && type != Type::kWelcome) {
      throw Refusal(Refusal::kMalformed, "a frame is longer than its fields");
    }
    return message;
  }
};

// An ERROR frame is thrown as a Refusal.
Frame receive_frame(Socket& socket, size_t max_body = kMaxBody);
// Sends an ERROR frame if that is possible without waiting.
void send_refusal(Socket& socket, const Refusal& refusal);

template <typename Message>
void send(Socket& socket, const Message& message) {
  socket.send(encode(message), {});
}

// Pads the frame to whole cache lines. Behind a 13-byte frame, the kernel's copy of page-aligned
// payload took twice as long on an AMD EPYC.
template <typename Message>
void send(Socket& socket, Message message, std::span<const Bytes> payload) {
  const size_t size = encode(message).size();
  message.padding.resize(round_up(size, kPayloadAlignment) - size);
  socket.send(encode(message), payload);
}

template <typename Message>
Message receive(Socket& socket) {
  return receive_frame(socket).as<Message>();
}

}  // namespace ctxmem::wire
