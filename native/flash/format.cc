#include "flash/format.h"

#include <cctype>
#include <cinttypes>

#include "wire/namespace.h"

namespace ctxmem::flash {
namespace {

constexpr std::string_view kRecordPurpose = "ctxmem record v1 ";

std::string_view tenant_of(std::string_view space) {
  const std::string_view suffix = wire::Namespace::tenant_in(space);
  return suffix.empty() ? "default" : suffix;
}

template <typename T>
void append_raw(std::string& text, const T& value) {
  text.append(reinterpret_cast<const char*>(&value), sizeof value);
}

void append_hex(std::string& text, std::string_view bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  for (const unsigned char byte : bytes) text.append({kDigits[byte >> 4], kDigits[byte & 15]});
}

// The namespace holds the tenant's name too, and readers take it from there. So a byte that no
// valid name has, and that JSON would have to escape, can simply be replaced.
void append_tenant(std::string& text, std::string_view tenant) {
  for (const char byte : tenant) {
    text += byte >= ' ' && byte <= '~' && byte != '"' && byte != '\\' ? byte : '?';
  }
}

}  // namespace

std::string segment_name(uint64_t serial) {
  std::array<char, 32> name{};
  const int length = std::snprintf(name.data(), name.size(), "%016" PRIx64 ".segment", serial);
  return {name.data(), static_cast<size_t>(length)};
}

std::string encode_manifest(std::span<const Origin> origins, std::span<const Row> rows) {
  std::string text(sizeof(uint32_t), '\0');
  text.reserve(manifest_bytes(origins, rows.size()));
  text += '[';
  for (const Origin& origin : origins) {
    text += &origin == origins.data() ? "[\"" : ",[\"";
    append_tenant(text, tenant_of(origin.space));
    for (const std::string* name : {&origin.space, &origin.label.session, &origin.label.salt}) {
      text += "\",\"";
      append_hex(text, *name);
    }
    text += "\"," + std::to_string(origin.label.ttl_ms) + "]";
  }
  text += ']';
  const auto json_bytes = static_cast<uint32_t>(text.size() - sizeof(uint32_t));
  std::memcpy(text.data(), &json_bytes, sizeof json_bytes);
  for (const Row& row : rows) append_raw(text, row);
  return text;
}

size_t manifest_bytes(std::span<const Origin> origins, size_t rows) {
  constexpr size_t kPunctuationAndTtl = 15 + 20;
  size_t bytes = sizeof(uint32_t) + 2 + rows * sizeof(Row);
  for (const auto& [space, label] : origins) {
    bytes += kPunctuationAndTtl + tenant_of(space).size() +
             2 * (space.size() + label.session.size() + label.salt.size());
  }
  return bytes;
}

Cipher& RecordCipher::cipher_for(const SegmentKey& key, std::string_view space) {
  if (key != key_) by_tenant_.clear();
  key_ = key;
  const std::string_view tenant = tenant_of(space);
  auto found = by_tenant_.find(tenant);
  if (found == by_tenant_.end()) {
    const std::string purpose = std::string(kRecordPurpose).append(tenant);
    found = by_tenant_.emplace(tenant, Cipher::derive(key, purpose)).first;
  }
  return *found->second;
}

ConstBytes RecordCipher::identity_of(const Row& row, std::string_view space) {
  identity_.clear();
  append_raw(identity_, row.key);
  append_raw(identity_, row.size);
  append_raw(identity_, row.codec);
  identity_ += space;
  return std::as_bytes(std::span(identity_));
}

void RecordCipher::seal(const SegmentKey& key, const Row& row, std::string_view space,
                        ConstBytes payload, Bytes out) {
  cipher_for(key, space).seal(row.offset, payload, identity_of(row, space), out);
}

bool RecordCipher::open(const SegmentKey& key, const Row& row, std::string_view space,
                        ConstBytes sealed, Bytes payload) {
  return cipher_for(key, space).open(row.offset, sealed, identity_of(row, space), payload);
}

}  // namespace ctxmem::flash
