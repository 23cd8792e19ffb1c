// The vocabulary that the store, the wire and the client share.
#pragma once

#include <algorithm>
#include <array>
#include <compare>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/bytes.h"
#include "types/lookup_outcome.h"

namespace ctxmem {

using Key = std::array<std::byte, 16>;
using Keys = std::span<const Key>;

constexpr size_t kMaxBlockBytes = kGiB;

// The values travel on the wire.
enum class Status : uint8_t {
  kOk = 0,
  kMissing = 1,
  kFull = 2,         // storing it would evict its own prefix, or more valuable blocks
  kTooLarge = 3,     // larger than the arena
  kBusy = 4,         // the node could not get to it in time
  kUnreadable = 5,   // a cold tier failed, or its copy was damaged
  kUnavailable = 6,  // no node answered
  kDeadline = 7,
  kCancelled = 8,
  kWanted = 255,  // space is reserved, and the payload is awaited
};

constexpr Status status_of(LookupOutcome outcome) {
  return is_hit(outcome) ? Status::kOk : Status::kMissing;
}

enum class Tier : uint8_t { kFlash = 0, kObject = 1, kPeer = 2 };
constexpr std::array kTierNames{"flash", "object", "peer"};
constexpr size_t kTiers = kTierNames.size();

enum class Policy : uint8_t { kAdaptive, kLru };

// Why a turn has ended.
enum class Hint : uint8_t { kToolCall, kPerson };

// The values travel on the wire.
enum class SessionAction : uint8_t {
  kPin = 0,
  kPrefetch = 1,
  kDemote = 2,
  kRelease = 3,
  kToolCall = 4,
  kPerson = 5,
};

struct SessionReply {
  Status status = Status::kOk;  // kFull: the pin quota would be exceeded
  uint64_t blocks = 0;
};

// The metadata that a put attaches to its blocks. A block keeps the label of its first put.
struct Label {
  std::string session;
  std::string salt;     // a digest, or empty
  uint64_t ttl_ms = 0;  // 0: no expiry; in a put, the node's default

  auto operator<=>(const Label&) const = default;
};

// The bytes that a segment needs to record a namespace and a label whose names total `name_bytes`.
// They are written in hex, in their extent's manifest and again in the footer (docs/storage.md).
constexpr uint64_t origin_overhead(size_t name_bytes) { return 2 * (2 * name_bytes + 48); }
// The bytes that a segment needs to record one block's row, in the manifest and the footer.
constexpr uint64_t kRowOverhead = 2 * uint64_t{64};

struct Put {
  std::string_view space;  // the encoded namespace, followed by the tenant's name
  Label label;
  bool chain = true;
  std::optional<Key> parent;
  Keys keys;
  std::span<const uint32_t> sizes;
};

// The byte range that a read takes from each block.
struct Portion {
  uint32_t offset = 0;
  uint32_t length = 0;  // 0: the whole block
  uint32_t tokens = 0;  // the prefill tokens that each hit saves, for metrics
  // If it is not 0, the blocks are packed and the range counts bytes of their contents, of which a
  // whole block has this many.
  uint32_t unpacked_bytes = 0;

  // What the read takes of a block. For a packed one this is an estimate.
  uint32_t bytes_of(uint32_t stored_bytes) const {
    if (unpacked_bytes > 0) return uint64_t{stored_bytes} * length / unpacked_bytes;
    const uint32_t rest = stored_bytes - std::min(stored_bytes, offset);
    return length > 0 ? std::min(rest, length) : rest;
  }
  bool ends_before(uint32_t stored_bytes) const {
    return length > 0 &&
           uint64_t{offset} + length < (unpacked_bytes > 0 ? unpacked_bytes : stored_bytes);
  }
};

// A put's position in the node's write-behind queue, which a later flush waits for.
struct Receipt {
  uint64_t ticket = 0;  // a flush up to this ticket covers the put's blocks
  uint64_t losses = 0;  // blocks that the node had failed to persist before the put
};

// What a node reports about some keys, so that a client can choose a node for a put.
struct PlacementInfo {
  std::vector<Status> statuses;  // kWanted: another put is writing the block
  uint32_t branches = 0;         // children of the last key that is stored or being written
  uint64_t prefix_bytes = 0;     // size of that block and its ancestors; 0 without children
  uint64_t used = 0;             // bytes that the tenant has stored or reserved
  uint64_t room = 0;
  bool open = true;  // false while the node is draining or drained
};

// What a search for a chain does to the blocks that it finds. The values travel on the wire.
enum class Intent : uint8_t { kUse = 0, kPeek = 1, kPrefetch = 2 };

// What one node has of a chain, and what a client needs to know to place the rest.
struct Found {
  static constexpr uint32_t kNone = UINT32_MAX;

  std::vector<LookupOutcome> outcomes;
  uint32_t awaited = kNone;  // the key after the node's last hit, if a put is writing it
  uint32_t ancestors = 0;    // of the first key, on this node
  // These three are about the node's last hit, and the rest are as in PlacementInfo.
  std::string salt = {};
  uint32_t branches = 0;
  uint64_t prefix_bytes = 0;
  uint64_t used = 0;
  uint64_t room = 0;
  bool open = true;

  // Whether it can answer that many keys. A client indexes arrays by what a node has sent.
  bool fits(size_t keys) const {
    const auto known = [](LookupOutcome outcome) { return outcome <= LookupOutcome::kNeverStored; };
    return outcomes.size() == keys && std::ranges::all_of(outcomes, known) &&
           (awaited == kNone || awaited < keys);
  }
};

// A run of stored blocks that can be copied to another node with one put.
struct BlockRun {
  Label label;
  bool chain = true;
  std::vector<Key> parent;  // none or one
  std::vector<Key> keys;
  std::vector<uint32_t> sizes;
};

enum class FlushState : uint8_t { kFailed = 0, kSynced = 1, kProgressing = 2 };

}  // namespace ctxmem
