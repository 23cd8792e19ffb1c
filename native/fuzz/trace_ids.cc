// The reader of a trace's ids, given any text. It must number blocks as a plain trie does.
#include <map>
#include <ranges>
#include <stdexcept>

#include "base/check.h"
#include "simulate/forest_builder.h"

using namespace ctxmem;

// A semicolon ends a chain, and an empty chain starts a new scope.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  ForestBuilder forest;
  std::map<std::pair<int32_t, std::string>, int32_t> trie;
  int32_t blocks = 0;
  const std::string text(data, data + size);
  for (const auto part : text | std::views::split(';')) {
    std::string ids(part.begin(), part.end());
    if (ids.empty()) {
      forest.new_scope();
      trie.clear();
    }
    int32_t leaf = ForestBuilder::kNoBlock;
    try {
      leaf = forest.add(ids);
    } catch (const std::invalid_argument&) {
      return 0;
    }
    std::erase_if(ids, [](unsigned char one) { return std::isspace(one) != 0; });
    int32_t expected = ForestBuilder::kNoBlock;
    for (const auto id : ids | std::views::split(',')) {
      const auto [entry, is_new] = trie.try_emplace({expected, {id.begin(), id.end()}}, blocks);
      blocks += is_new ? 1 : 0;
      expected = entry->second;
    }
    check(leaf == expected && std::ssize(forest.parents()) == blocks);
  }
  return 0;
}
