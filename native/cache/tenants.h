#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <map>

#include "cache/layered_reads.h"
#include "index/index.h"
#include "telemetry/lookup_log.h"

namespace ctxmem {

constexpr TenantId kMaxTenants = 1 << 13;

// What a tenant may take of a node.
struct Allowance {
  uint64_t quota = 0;   // in bytes as put, over all tiers; 0: none
  double share = 0;     // the part of each tier that other tenants' puts leave alone
  uint64_t room = 0;    // the bytes that it can expect to keep here, for placement
  uint64_t ttl_ms = 0;  // for puts that give none; 0: the node's
};

// Why a block of a put was not stored.
enum class RejectReason : uint8_t { kFull, kDeclined, kQuota, kTooLarge, kBusy, kDraining };
constexpr std::array kRejectReasonNames{"full",      "declined", "quota",
                                        "too_large", "busy",     "draining"};

// In blocks, unless the name says otherwise.
struct Traffic {
  OutcomeCounts lookups;
  uint64_t hits = 0;
  uint64_t hit_bytes = 0;
  uint64_t hit_tokens = 0;
  uint64_t misses = 0;
  uint64_t cold_hits = 0;
  uint64_t unreadable = 0;
  uint64_t late = 0;
  uint64_t stored = 0;
  uint64_t stored_bytes = 0;
  uint64_t duplicates = 0;
  std::array<uint64_t, kRejectReasonNames.size()> refused{};
  uint64_t evicted = 0;
  uint64_t expired = 0;

  void count_hits(uint64_t blocks, uint64_t bytes, uint64_t tokens_each) {
    hits += blocks;
    hit_bytes += bytes;
    hit_tokens += blocks * tokens_each;
  }
};

struct Usage {
  Allowance allowance;
  uint64_t entries = 0;  // of the index
  uint64_t blocks = 0;   // each counts once, however many tiers have it
  uint64_t bytes = 0;
  uint64_t dram_blocks = 0;
  uint64_t dram_bytes = 0;
  std::array<uint64_t, kTiers> cold_blocks{};
  std::array<uint64_t, kTiers> cold_bytes{};
  uint64_t dram_footprint = 0;  // as the arena rounds them
  uint64_t cold_footprint = 0;  // with what a segment records of each
  uint64_t name_bytes = 0;      // of long names; see Names
  uint64_t pinned_sessions = 0;
  uint64_t queued_prefetches = 0;
  uint64_t reserved_bytes = 0;
  uint64_t pinned_bytes = 0;
  Traffic traffic;
};

struct Account : Usage {
  // Its share of a table with `slots` for all tenants. One with no share still gets a few.
  uint64_t part_of(uint64_t slots) const {
    return std::max(slots / 1024,
                    static_cast<uint64_t>(allowance.share * static_cast<double>(slots)));
  }

  LayeredReads layered_reads;
  LookupLog lookup_log;  // has a lock of its own
};

// The tenants' accounts. The default tenant's name is empty. An account never moves.
class Tenants {
 public:
  using NameIn = std::function<std::string_view(std::string_view space)>;

  Tenants(NameIn name_in, uint64_t capacity) : name_in_(std::move(name_in)) {
    ids_[""] = 0;
    accounts_.emplace_back().allowance = {.share = 1, .room = capacity};
  }

  Account& operator[](TenantId id) USES_POLICY { return accounts_[id]; }
  std::string_view name_in(std::string_view space) const { return name_in_(space); }
  TenantId of_space(std::string_view space) USES_POLICY { return named(name_in_(space)); }
  // Names last as long as the node runs. Those past the limit share the last account.
  TenantId named(std::string_view name) USES_POLICY {
    if (const auto known = find(name)) return *known;
    accounts_.emplace_back();
    return ids_[std::string(name)] = static_cast<TenantId>(accounts_.size() - 1);
  }
  // Unlike named(), it opens no account.
  std::optional<TenantId> find(std::string_view name) const USES_POLICY {
    if (const auto known = ids_.find(name); known != ids_.end()) return known->second;
    return accounts_.size() == kMaxTenants ? std::optional<TenantId>(kMaxTenants - 1)
                                           : std::nullopt;
  }
  const auto& all() const USES_POLICY { return ids_; }

  // Tenants that are not listed keep their blocks, and lose them first.
  void allow(const std::map<std::string, Allowance>& allowances) USES_POLICY {
    for (Account& account : accounts_) account.allowance = {};
    for (const auto& [name, allowance] : allowances) (*this)[named(name)].allowance = allowance;
  }

  // The first entry that pick(tenant) gives, asking the tenants that are furthest above their
  // share of `use` first. None that is less far above it than `last` is asked.
  template <typename Use, typename Pick>
  EntryId take_fairly(Use use, std::optional<TenantId> last, Pick pick) WRITES_INDEX {
    if (accounts_.size() == 1) return pick(0);
    double total = 0;
    for (const Account& account : accounts_) total += static_cast<double>(use(account));
    order_.clear();
    for (const Account& account : accounts_) {
      const auto id = static_cast<TenantId>(order_.size());
      const double excess = static_cast<double>(use(account)) - account.allowance.share * total;
      order_.emplace_back(excess, id != last, id);
    }
    for (std::ranges::make_heap(order_); !order_.empty(); order_.pop_back()) {
      std::ranges::pop_heap(order_);
      const TenantId tenant = std::get<2>(order_.back());
      if (const EntryId id = pick(tenant); id != kNoEntry || tenant == last) return id;
    }
    return kNoEntry;
  }

 private:
  NameIn name_in_;
  std::map<std::string, TenantId, std::less<>> ids_;
  std::deque<Account> accounts_;
  std::vector<std::tuple<double, bool, TenantId>> order_;
};

}  // namespace ctxmem
