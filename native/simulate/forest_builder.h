#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "index/hash_table.h"

namespace ctxmem {

// Numbers a trace's unique blocks in the order in which they first appear.
//
// A block is an id after a given parent, so ids need not be chained hashes. They are compared as
// text, since some traces have ids of more than 64 bits.
class ForestBuilder {
 public:
  static constexpr int32_t kNoBlock = -1;

  // Adds a chain of whole numbers with commas between, and returns its last block. Throws
  // std::invalid_argument if one is not a whole number.
  int32_t add(std::string_view ids);
  // Adds a chain of `count` blocks without ids after `parent`, and returns its last.
  int32_t grow(int32_t parent, uint32_t count);
  // Later ids never match earlier ones.
  void new_scope();

  const std::vector<int32_t>& parents() const { return parents_; }
  // For each block, the length of the chain that ends with it.
  const std::vector<int32_t>& depths() const { return depths_; }

 private:
  static constexpr size_t kMaxBlocks = size_t{1} << 29;

  int32_t child(int32_t parent, std::string_view id);
  int32_t append(int32_t parent, std::string_view id);
  std::string_view id_of(int32_t block) const;

  std::vector<int32_t> parents_;
  std::vector<int32_t> depths_;

  // These describe only the present scope, which starts with block `first_`.
  int32_t first_ = 0;
  std::string ids_;
  std::vector<size_t> id_starts_{0};
  // Most blocks have the number after their parent's, and are found there. These are the others.
  // The table's ids start at 1, and those of earlier scopes stay in it.
  HashTable branches_{kMaxBlocks};
};

}  // namespace ctxmem
