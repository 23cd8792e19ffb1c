#pragma once

#include <bit>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <vector>

#include "types/block.h"

namespace ctxmem {

// A trace's blocks. Each has a parent with a lower number, or -1 if it is a root.
class Forest {
 public:
  explicit Forest(std::span<const int32_t> parents) : parents_(parents.begin(), parents.end()) {
    for (int64_t block = 0; block < std::ssize(parents_); ++block) {
      if (parents_[block] < -1 || parents_[block] >= block) {
        throw std::invalid_argument("a block's parent must come before it");
      }
    }
  }

  size_t size() const { return parents_.size(); }

  // Visits each block from the leaf up to its root. A leaf of -1 is a request without blocks.
  template <typename Visit>
  void walk_to_root(int64_t leaf, Visit visit) const {
    if (leaf < -1 || leaf >= std::ssize(parents_)) throw std::invalid_argument("no such block");
    for (; leaf >= 0; leaf = parents_[leaf]) visit(leaf);
  }

  std::vector<Key> keys_to(int64_t leaf) const {
    std::vector<Key> keys;
    walk_to_root(leaf, [&](int64_t block) {
      keys.push_back(std::bit_cast<Key>(std::array<int64_t, 2>{block, 0}));
    });
    std::ranges::reverse(keys);
    return keys;
  }

 private:
  std::vector<int32_t> parents_;
};

}  // namespace ctxmem
