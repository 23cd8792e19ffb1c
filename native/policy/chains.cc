#include "policy/chains.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/hash.h"
#include "base/system.h"

namespace ctxmem {
namespace {

enum Family : uint8_t { kFirstTurn, kLaterTurn, kLeftBehind, kAfterTool, kAfterPerson, kBroken };

constexpr uint32_t kind_of(Family family, uint32_t member) {
  return family * ReturnModel::kKindsInFamily + member;
}

// A grade is a kind and whether the chain is recurrent, or one of these.
constexpr uint32_t kBusyGrade = 2 * ReturnModel::kKinds;

// How long after its lookup a request may take to get and put its blocks.
constexpr uint64_t kServingMs = 10'000;
constexpr double kRecurrentBonus = 4;
constexpr uint32_t kPaces = 12;
constexpr double kPacesPerOctave = 2;
constexpr float kGapSmoothing = 0.25;
constexpr uint64_t kUsualGapReturns = 4096;
// Fewer returns than this say too little, and the order is LRU.
constexpr uint64_t kLeastReturns = 64;
// Traffic that returns faster than this comes from a tool that loops, not from an engine.
constexpr double kLeastGapToDeclineMs = 100;

uint32_t first_turn_kind(size_t new_blocks) {
  return kind_of(kFirstTurn, std::min<uint32_t>(std::bit_width(new_blocks), 15));
}

}  // namespace

Chains::Chains(Settings settings, uint64_t dram_bytes, Publish publish, TenantOf tenant_of)
    : settings_(std::move(settings)),
      dram_bytes_(dram_bytes),
      publish_(std::move(publish)),
      tenant_of_(std::move(tenant_of)),
      seed_(random_u64()) {
  chains_.reserve(kChainSlots);
  chains_.resize(kFirstChainSlot);
}

Chains::Chain* Chains::find(ChainId id) {
  return id != kNoChain && chains_[slot_of(id)].id == id ? &chains_[slot_of(id)] : nullptr;
}

uint64_t Chains::hash(uint64_t space, const Key& key) const {
  const auto halves = std::bit_cast<std::array<uint64_t, 2>>(key);
  return fold_multiply(fold_multiply(halves[0] ^ seed_, halves[1] ^ ~seed_) ^ space, kGoldenRatio);
}

Chains::Match Chains::match(uint64_t space, const Key& key) {
  const auto found = slot_by_anchor_.find(hash(space, key));
  if (found == slot_by_anchor_.end()) return {};
  Chain& chain = chains_[found->second];
  const auto anchor = std::ranges::find(chain.anchors, found->first) - chain.anchors.begin();
  return {&chain, static_cast<Anchor>(anchor)};
}

Chains::Match Chains::deepest_match(uint64_t space, Keys keys) {
  for (size_t at = keys.size(); at-- > 0;) {
    const Match found = match(space, keys[at]);
    if (found.chain != nullptr) return {found.chain, found.anchor, at};
  }
  return {};
}

void Chains::set_anchor(Chain& chain, Anchor anchor, uint64_t hash) {
  const uint64_t old = std::exchange(chain.anchors[anchor], hash);
  if (old != 0 && std::ranges::count(chain.anchors, old) == 0) {
    const auto found = slot_by_anchor_.find(old);
    if (found != slot_by_anchor_.end() && found->second == slot_of(chain.id)) {
      slot_by_anchor_.erase(found);
    }
  }
  if (hash != 0) slot_by_anchor_[hash] = slot_of(chain.id);
}

// An anchor that is not among the keys stays as it was. Unrelated prompts share a first block.
void Chains::set_tip(Chain& chain, Keys last_keys, uint32_t length) {
  const auto set = [&](Anchor anchor, uint32_t depth) {
    const size_t from_end = length - depth;
    if (from_end >= last_keys.size() || (depth < 2 && anchor != kTip)) return;
    set_anchor(chain, anchor, hash(chain.space, last_keys[last_keys.size() - 1 - from_end]));
  };
  if (length == chain.length + 1 && length > 2) set_anchor(chain, kBeforeTip, chain.anchors[kTip]);
  set(kTip, length);
  set(kBeforeTip, length - 1);
  set(kMiddle, (length + 1) / 2);
  chain.length = length;
}

Chains::Chain& Chains::create(std::string_view space) {
  auto id = static_cast<ChainId>(chains_.size());
  if (id < kChainSlots) {
    chains_.emplace_back();
  } else {
    auto& most = *std::ranges::max_element(by_recency_, {}, &std::list<uint32_t>::size);
    Chain& oldest = chains_[most.front()];
    most.pop_front();
    for (const Anchor anchor : {kTip, kBeforeTip, kMiddle, kCursor}) set_anchor(oldest, anchor, 0);
    unhinted_.erase({oldest.history.session, slot_of(oldest.id)});
    model_.abandon(oldest.interval, now_ms_);
    if (oldest.hinted) model_.abandon(*oldest.hinted, now_ms_);
    id = oldest.id + kChainSlots;
  }
  Chain& chain = chains_[slot_of(id)] = {};
  chain.id = id;
  chain.space = std::hash<std::string_view>{}(space);
  chain.recurrent = settings_.is_recurrent(space);
  chain.tenant = static_cast<uint32_t>(tenant_of_(space));
  if (chain.tenant >= by_recency_.size()) by_recency_.resize(chain.tenant + 1);
  auto& own = by_recency_[chain.tenant];
  chain.place = own.insert(own.end(), slot_of(id));
  return chain;
}

void Chains::end_intervals(Chain& chain, double yield) {
  model_.end(chain.interval, now_ms_, yield);
  if (chain.hinted) model_.end(*std::exchange(chain.hinted, {}), now_ms_, yield);
}

void Chains::begin_interval(Chain& chain, uint32_t kind) {
  chain.interval = model_.begin(kind, now_ms_);
  chain.serial = ++serial_;
  auto& own = by_recency_[chain.tenant];
  own.splice(own.end(), own, chain.place);
  if (chain.history.session != 0) unhinted_.emplace(chain.history.session, slot_of(chain.id));
}

// The chain's gaps against those of all chains.
uint32_t Chains::pace_of(const History& history) const {
  if (history.turns < 2) return kPaces / 2;
  const double pace = (history.log_gap - usual_log_gap_) * kPacesPerOctave + kPaces / 2.0;
  return static_cast<uint32_t>(std::clamp(pace, 0.0, kPaces - 1.0));
}

Chains::Chain& Chains::come_back(const Match& match, std::string_view space, Keys keys) {
  Chain& old = *match.chain;
  const uint32_t shared = match.anchor == kTip         ? old.length
                          : match.anchor == kBeforeTip ? old.length - 1
                                                       : (old.length + 1) / 2;
  // An engine asks only for what its own cache lacks, so the keys may start mid-chain.
  const size_t depth = std::max<size_t>(shared, match.at + 1);
  const auto log_gap = std::log2(static_cast<float>(now_ms_ - old.interval.since_ms + 1));
  end_intervals(old, static_cast<double>(match.at + 1) / static_cast<double>(depth));
  if (++returns_ == kLeastReturns) {
    for (const Chain& chain : std::span(chains_).subspan(kFirstChainSlot)) publish(chain);
  }
  usual_log_gap_ +=
      (log_gap - usual_log_gap_) / static_cast<double>(std::min(returns_, kUsualGapReturns));
  History history = old.history;
  history.log_gap += (log_gap - history.log_gap) *
                     std::max(kGapSmoothing, 1.0F / static_cast<float>(history.turns));
  ++history.turns;

  if (match.anchor != kTip) {
    set_anchor(old, kMiddle, 0);
    set_anchor(old, match.anchor, 0);
    begin_interval(old, kind_of(kLeftBehind, match.anchor));
    unhinted_.erase({old.history.session, slot_of(old.id)});
    set_busy(old, false);
  }
  Chain& chain = match.anchor == kTip ? old : create(space);
  chain.history = history;
  set_tip(chain, keys, static_cast<uint32_t>(depth + keys.size() - match.at - 1));
  // One gap says less than several.
  begin_interval(chain, kind_of(kLaterTurn, (history.turns > 2 ? kPaces : 0) + pace_of(history)));
  return chain;
}

ChainId Chains::ask(std::string_view space, Keys keys, bool any_stored, uint64_t now_ms) {
  if (settings_.policy == Policy::kLru || keys.empty()) return kNoChain;
  now_ms_ = now_ms;
  const Match found = deepest_match(std::hash<std::string_view>{}(space), keys);
  Chain* chain = found.chain;
  if (chain == nullptr || found.anchor == kCursor) {
    if (!any_stored) return kNoChain;
    chain = &create(space);
    chain->history.turns = 1;
    set_tip(*chain, keys, static_cast<uint32_t>(keys.size()));
    begin_interval(*chain, first_turn_kind(0));
  } else {
    // A router, a scheduler and each rank may all ask for one request.
    const bool repeated = found.anchor == kTip && found.at + 1 == keys.size() && chain->busy &&
                          is_being_served(chain->id, now_ms);
    if (!repeated) chain = &come_back(found, space, keys);
  }
  chain->asked_ms = now_ms;
  set_busy(*chain, true);
  return chain->id;
}

void Chains::answered(ChainId id, size_t found, Keys missing) {
  Chain* chain = find(id);
  if (chain == nullptr) return;
  chain->to_fetch = found;
  chain->declined = false;
  chain->to_store = missing.size();
  set_anchor(*chain, kCursor, missing.empty() ? 0 : hash(chain->space, missing.front()));
  if (chain->history.turns == 1) chain->interval.kind = first_turn_kind(missing.size());
}

ChainId Chains::expect(ChainId id, std::string_view space, uint64_t now_ms) {
  if (settings_.policy == Policy::kLru) return kNoChain;
  now_ms_ = now_ms;
  Chain* chain = find(id);
  if (chain == nullptr) {
    chain = &create(space);
    chain->history.turns = 1;
    begin_interval(*chain, first_turn_kind(0));
  }
  set_busy(*chain, true);
  return chain->id;
}

bool Chains::is_being_served(ChainId id, uint64_t now_ms) const {
  const Chain& chain = chains_[slot_of(id)];
  return id != kNoChain && chain.id == id && chain.asked_ms != 0 &&
         now_ms - chain.asked_ms < kServingMs;
}

void Chains::fetched(ChainId id) {
  Chain* chain = find(id);
  if (chain == nullptr) return;
  if (!learnt() && chain->used != serial_) {
    chain->used = ++serial_;
    chain->busy_ms = now_ms_;
    publish(*chain);
  }
  if (chain->to_fetch == 0) return;
  if (--chain->to_fetch == 0 && chain->to_store == 0) set_busy(*chain, false);
}

ChainId Chains::begin_put(const Put& put, uint64_t session, ChainId owner, bool rooted,
                          bool may_decline, uint64_t now_ms) {
  if (settings_.policy == Policy::kLru || put.keys.empty()) return kNoChain;
  now_ms_ = now_ms;
  const uint64_t space = std::hash<std::string_view>{}(put.space);
  const auto awaits = [](const Match& m) { return m.chain != nullptr && m.chain->to_store > 0; };
  const Match above = put.parent ? match(space, *put.parent) : Match{};
  Match found = match(space, put.keys.front());
  if (!awaits(found)) found = awaits(above) ? above : deepest_match(space, put.keys);

  Chain* chain = nullptr;
  if (awaits(found)) {
    chain = found.chain;
    if (may_decline) declinable_ = chain->id;
  } else if (is_being_served(owner, now_ms)) {
    chain = find(owner);
  } else if (found.chain != nullptr && found.anchor != kCursor) {
    chain = &come_back(found, put.space, put.keys);
  } else if (above.chain != nullptr && above.anchor == kTip) {
    // The engine had the prefix: the chain is alive, but keeping it has gained nothing so far.
    chain = above.chain;
    end_intervals(*chain, 0);
    uint32_t kind = chain->interval.kind;
    if (kind < kind_of(kLaterTurn, 0)) kind = first_turn_kind(chain->length + put.keys.size());
    begin_interval(*chain, rooted ? kind : kind_of(kBroken, 0));
    chain->grows = true;
  } else {
    chain = &create(put.space);
    chain->history.turns = 1;
    begin_interval(*chain, first_turn_kind(put.keys.size()));
    chain->grows = true;
  }
  if (session != 0) {
    unhinted_.erase({chain->history.session, slot_of(chain->id)});
    chain->history.session = session;
    if (!chain->hinted) unhinted_.emplace(chain->history.session, slot_of(chain->id));
  }
  set_busy(*chain, true);
  return chain->id;
}

bool Chains::declined() const {
  return declinable_ != kNoChain && chains_[slot_of(declinable_)].declined;
}

void Chains::end_put(ChainId id, const Put& put, size_t count) {
  const Keys taken = put.keys.first(count);
  for (const uint32_t size : put.sizes.first(count)) put_bytes_ += size;
  declinable_ = kNoChain;
  Chain* chain = find(id);
  if (chain == nullptr) return;
  chain->busy_bytes = put_bytes_;
  if (std::exchange(chain->grows, false) && !taken.empty()) {
    set_tip(*chain, taken, static_cast<uint32_t>(chain->length + taken.size()));
  }
  if (!taken.empty()) {
    const uint64_t last = hash(chain->space, taken.back());
    if (last == chain->anchors[kTip]) chain->to_store = chain->to_fetch = 0;
    set_anchor(*chain, kCursor, chain->to_store > 0 ? last : 0);
  }
  if (chain->to_store == 0 && chain->to_fetch == 0) set_busy(*chain, false);
}

void Chains::hint(uint64_t session, Hint hint, uint64_t now_ms) {
  now_ms_ = now_ms;
  for (auto at = unhinted_.lower_bound({session, 0}); at != unhinted_.end() && at->first == session;
       at = unhinted_.erase(at)) {
    Chain& chain = chains_[at->second];
    const Family family = hint == Hint::kToolCall ? kAfterTool : kAfterPerson;
    const uint32_t member = chain.history.turns > 1 ? pace_of(chain.history) : kPaces;
    chain.hinted = model_.begin(kind_of(family, member), now_ms);
    chain.serial = ++serial_;
    publish(chain);
  }
}

void Chains::set_busy(Chain& chain, bool busy) {
  chain.busy = busy;
  if (busy) {
    chain.used = ++serial_;
    chain.busy_ms = now_ms_;
    chain.busy_bytes = put_bytes_;
  }
  publish(chain);
}

Rank Chains::idle_rank(const Chain& chain) {
  const IdleInterval interval = chain.hinted.value_or(chain.interval);
  return {2 * interval.kind + (chain.recurrent ? 1 : 0), interval.since_ms, chain.serial, chain.id};
}

bool Chains::learnt() const { return returns_ >= kLeastReturns; }

void Chains::publish(const Chain& chain) {
  if (learnt() && !chain.busy) return publish_(idle_rank(chain));
  // Until the model has learnt, all chains are of one kind, and go in the order of their last use.
  const uint32_t grade = learnt() ? kBusyGrade : static_cast<uint32_t>(chain.recurrent);
  publish_({grade, chain.busy_ms, chain.used, chain.id});
}

double Chains::worth(const Rank& rank) const {
  return model_.worth(rank.grade / 2, ReturnModel::bin_of(now_ms_ - rank.since_ms)) *
         (rank.grade % 2 == 1 ? kRecurrentBonus : 1);
}

void Chains::learn() {
  std::vector<IdleInterval> open;
  for (size_t slot = kFirstChainSlot; slot < chains_.size(); ++slot) {
    open.push_back(chains_[slot].interval);
    if (chains_[slot].hinted) open.push_back(*chains_[slot].hinted);
  }
  model_.learn(open, now_ms_);
}

// A lookup need not be followed by anything, so it must not hold the cache for long, by the clock
// or by the traffic.
void Chains::end_overdue_requests(const std::set<Rank>& ranking) {
  for (auto busy = ranking.lower_bound({kBusyGrade}); busy != ranking.end();
       busy = ranking.lower_bound({kBusyGrade})) {
    Chain& chain = *find(busy->chain);
    if (now_ms_ - chain.busy_ms < kServingMs && put_bytes_ - chain.busy_bytes < dram_bytes_ / 2) {
      return;
    }
    set_busy(chain, false);
  }
}

ChainId Chains::least(const std::set<Rank>& ranking, bool put_is_rival) {
  end_overdue_requests(ranking);
  if (ranking.empty()) return kNoChain;  // only chains without blocks were ranked
  if (learnt() && model_.stale(size())) learn();

  std::tuple least{std::numeric_limits<double>::infinity(), uint64_t{0}, ranking.begin()->chain};
  // The oldest of each grade and age bin speaks for the others.
  for (auto at = ranking.begin(); at != ranking.end() && at->grade != kBusyGrade;) {
    least = std::min(least, {worth(*at), at->serial, at->chain});
    const uint64_t bin_starts = ReturnModel::age_of(ReturnModel::bin_of(now_ms_ - at->since_ms));
    at = ranking.lower_bound({at->grade, now_ms_ - bin_starts + 1});
  }
  const auto [least_worth, serial, chain] = least;

  Chain* incoming = put_is_rival ? find(declinable_) : nullptr;
  if (incoming == nullptr || !learnt() || std::isinf(least_worth) ||
      usual_log_gap_ < std::log2(kLeastGapToDeclineMs)) {
    return chain;
  }
  incoming->declined = worth(idle_rank(*incoming)) < least_worth;
  return incoming->declined ? kNoChain : chain;
}

}  // namespace ctxmem
