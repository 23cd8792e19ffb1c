#pragma once

#include <cstring>
#include <random>
#include <vector>

#include "types/block.h"
#include "wire/socket.h"

namespace ctxmem {

// The same numbers with every standard library, which the distributions do not promise.
class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}
  uint64_t below(uint64_t end) { return engine_() % end; }
  uint64_t between(uint64_t least, uint64_t most) { return least + below(most - least + 1); }
  bool one_in(uint64_t n) { return below(n) == 0; }

  // Removes and returns any item.
  template <typename T>
  T take(std::vector<T>& items) {
    std::swap(items[below(items.size())], items.back());
    T item = std::move(items.back());
    items.pop_back();
    return item;
  }

 private:
  std::mt19937_64 engine_;
};

inline Key key_of(uint64_t number) { return std::bit_cast<Key>(std::array<uint64_t, 2>{number}); }

inline std::vector<std::byte> payload_of(uint64_t seed, size_t size) {
  std::vector<std::byte> bytes(round_up(size, sizeof(uint64_t)));
  uint64_t state = seed * 0x9e3779b97f4a7c15;
  for (std::byte *at = bytes.data(), *end = at + bytes.size(); at < end; at += sizeof state) {
    state = state * 6364136223846793005 + 1442695040888963407;
    const uint64_t word = state ^ (state >> 32);
    std::memcpy(at, &word, sizeof word);
  }
  bytes.resize(size);
  return bytes;
}

// Both ends of a connection.
struct SocketPair {
  Address address = Address::local("ctxmem-test-" + std::to_string(random_u64()));
  Socket listener = Socket::listen(address);
  Socket near = Socket::connect(address, {});
  Socket far = listener.accept().value();
};

}  // namespace ctxmem
