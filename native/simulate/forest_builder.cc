#include "simulate/forest_builder.h"

#include <stdexcept>

#include "base/hash.h"

namespace ctxmem {
namespace {

void skip_spaces(std::string_view& text) {
  while (!text.empty() && (text[0] == ' ' || (text[0] >= '\t' && text[0] <= '\r'))) {
    text.remove_prefix(1);
  }
}

// Takes a whole number, and the spaces round it, from the front of the text.
std::string_view take_id(std::string_view& text) {
  skip_spaces(text);
  const size_t sign = text.starts_with('-') ? 1 : 0;
  size_t end = sign;
  while (end < text.size() && text[end] >= '0' && text[end] <= '9') ++end;
  const std::string_view id = text.substr(0, end);
  text.remove_prefix(end);
  skip_spaces(text);
  if (end == sign || (!text.empty() && text[0] != ',')) {
    throw std::invalid_argument("an id is not a whole number");
  }
  return id;
}

}  // namespace

int32_t ForestBuilder::add(std::string_view ids) {
  skip_spaces(ids);
  if (ids.empty()) return kNoBlock;
  for (int32_t block = kNoBlock;; ids.remove_prefix(1)) {
    block = child(block, take_id(ids));
    if (ids.empty()) return block;
  }
}

int32_t ForestBuilder::grow(int32_t parent, uint32_t count) {
  if (parent < kNoBlock || parent >= std::ssize(parents_)) {
    throw std::invalid_argument("no such block");
  }
  for (; count > 0; --count) parent = append(parent, {});
  return parent;
}

void ForestBuilder::new_scope() {
  first_ = static_cast<int32_t>(parents_.size());
  ids_.clear();
  id_starts_.resize(1);
}

int32_t ForestBuilder::child(int32_t parent, std::string_view id) {
  if (parent != kNoBlock) {
    const int32_t next = parent + 1;
    if (next == std::ssize(parents_)) return append(parent, id);
    if (parents_[next] == parent && id_of(next) == id) return next;
  }
  const uint64_t place =
      uint64_t{static_cast<uint32_t>(parent)} << 32 | static_cast<uint32_t>(first_);
  const auto hash =
      static_cast<uint32_t>(fold_multiply(std::hash<std::string_view>{}(id) ^ place, kGoldenRatio));
  const uint32_t known = branches_.find(hash, [&](uint32_t candidate) {
    const auto block = static_cast<int32_t>(candidate - 1);
    return block >= first_ && parents_[block] == parent && id_of(block) == id;
  });
  if (known != 0) return static_cast<int32_t>(known - 1);
  const int32_t block = append(parent, id);
  branches_.insert(hash, block + 1);
  return block;
}

int32_t ForestBuilder::append(int32_t parent, std::string_view id) {
  if (parents_.size() == kMaxBlocks) {
    throw std::overflow_error("the trace has too many blocks");
  }
  parents_.push_back(parent);
  depths_.push_back(parent == kNoBlock ? 1 : depths_[parent] + 1);
  ids_ += id;
  id_starts_.push_back(ids_.size());
  return static_cast<int32_t>(parents_.size() - 1);
}

std::string_view ForestBuilder::id_of(int32_t block) const {
  const size_t start = id_starts_[block - first_];
  return std::string_view(ids_).substr(start, id_starts_[block - first_ + 1] - start);
}

}  // namespace ctxmem
