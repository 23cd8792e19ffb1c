#pragma once

#include <fuzzer/FuzzedDataProvider.h>

#include "base/check.h"
#include "wire/cluster_messages.h"

namespace ctxmem {

constexpr uint32_t kFuzzBlock = 256;

// Turns a fuzzer's bytes into values that are mostly small and valid, and now and then anything.
// Plain mutation would seldom get past a frame's lengths.
class Inventor : public FuzzedDataProvider {
 public:
  using FuzzedDataProvider::FuzzedDataProvider;

  uint8_t below(uint8_t end) { return ConsumeIntegralInRange<uint8_t>(0, end - 1); }
  bool seldom() { return ConsumeIntegral<uint8_t>() >= 0xf0; }

  template <typename T>
  T any() {
    T value{};
    invent(value);
    return value;
  }
  template <typename... Fields>
  void operator()(Fields&... fields) {
    (invent(fields), ...);
  }
  void trailing(auto&... fields) { (invent(fields), ...); }

  // Appends a frame of one of the types, which may be damaged, or else bytes of no form.
  template <typename... Messages>
  void add_frame(std::vector<std::byte>& stream) {
    int choice = below(sizeof...(Messages) + 1);
    std::vector<std::byte> frame;
    if (!((choice-- == 0 && (frame = frame_of<Messages>(), true)) || ...)) {
      frame = ConsumeBytes<std::byte>(ConsumeIntegralInRange<size_t>(0, 2 * kFuzzBlock));
    }
    while (!frame.empty() && seldom()) {
      frame[ConsumeIntegralInRange<size_t>(0, frame.size() - 1)] = any<std::byte>();
    }
    stream.insert(stream.end(), frame.begin(), frame.end());
  }

  static std::string space(const char* model) {
    return wire::Namespace{kFuzzBlock, 1, model, "u8", "", "0/2", ""}.encode();
  }

 private:
  template <typename Message>
  std::vector<std::byte> frame_of() {
    Message message;
    Message::fields(message, *this);
    return wire::encode(message);
  }

  template <wire::Plain T>
  void invent(T& value) {
    const Bytes bytes = std::as_writable_bytes(std::span(&value, 1));
    std::ranges::fill(bytes, std::byte{0});
    if (seldom()) return static_cast<void>(ConsumeData(bytes.data(), bytes.size()));
    const size_t step = std::is_same_v<T, Key> ? sizeof(Key) : sizeof(uint32_t);
    for (size_t at = 0; at < bytes.size(); at += step) {
      bytes[at] = std::byte{ConsumeIntegral<uint8_t>()};
    }
  }
  void invent(bool& value) { value = ConsumeBool(); }
  void invent(std::string& text) {
    const std::array<std::string, 5> usual{space("a"), space("b"), "", "s", std::string(16, 'x')};
    text = seldom() ? ConsumeRandomLengthString(2 * wire::kMaxText) : usual.at(below(usual.size()));
  }
  template <wire::Composite T>
  void invent(T& value) {
    T::fields(value, *this);
  }
  template <typename T>
  void invent(std::vector<T>& list) {
    list.resize(below(10));
    for (T& item : list) invent(item);
  }
};

}  // namespace ctxmem
