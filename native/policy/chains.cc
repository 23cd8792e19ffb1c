// How Chains follows a conversation through its lookups, gets and puts.
#include "policy/chains.h"

#include <algorithm>
#include <cmath>

#include "policy/grades.h"

namespace ctxmem {
namespace {

constexpr uint32_t kPaces = 12;
constexpr double kPacesPerOctave = 2;
constexpr float kGapSmoothing = 0.25;
constexpr uint64_t kUsualGapReturns = 4096;
// A chain without blocks is remembered for this many usual gaps, so that its return is still seen.
constexpr double kGapsToRemember = 16;
// A chain takes several times the memory of an index entry.
constexpr size_t kEntriesPerChain = 2;

uint32_t first_turn_kind(size_t new_blocks) {
  return kind_of(kFirstTurn, std::min<uint32_t>(std::bit_width(new_blocks), 15));
}

uint64_t hash_of_space(std::string_view space) { return std::hash<std::string_view>{}(space); }

}  // namespace

Chains::Chains(Settings settings, uint64_t dram_bytes, size_t max_entries, Cache& cache)
    : settings_(std::move(settings)),
      dram_bytes_(dram_bytes),
      max_slots_(std::clamp<size_t>(max_entries / kEntriesPerChain, kLeastSlots, kChainSlots)),
      cache_(cache),
      anchors_(max_slots_),
      chains_(max_slots_) {
  chains_.append();
  anchors_.add_slot();
}

Chains::Chain* Chains::find(ChainId id) {
  return id != kNoChain && chains_[slot_of(id)].id == id ? &chains_[slot_of(id)] : nullptr;
}

// Also ranks a few of the chains that were made before the model had learnt.
void Chains::advance(uint64_t now_ms) {
  now_ms_ = std::max(now_ms_, now_ms);
  for (size_t i = 0; i < StoreLock::kStep && unranked_below_ > kFirstChainSlot; ++i) {
    publish(chains_[--unranked_below_]);
  }
}

void Chains::set_anchor(const Chain& chain, Anchor anchor, uint64_t hash) {
  anchors_.set(slot_of(chain.id), anchor, hash);
}

// An anchor that is not among the keys stays as it was. The first block is an anchor only as the
// tip, since unrelated prompts share it.
void Chains::set_tip(Chain& chain, Keys last_keys, uint32_t length) {
  const auto set = [&](Anchor anchor, uint32_t depth) {
    const size_t from_end = length - depth;
    if (from_end >= last_keys.size() || (depth < 2 && anchor != Anchor::kTip)) return;
    const Key& key = last_keys[last_keys.size() - 1 - from_end];
    set_anchor(chain, anchor, anchors_.hash(chain.space, key));
  };
  if (length == chain.length + 1 && length > 2) {
    set_anchor(chain, Anchor::kBeforeTip, anchors_.get(slot_of(chain.id), Anchor::kTip));
  }
  set(Anchor::kTip, length);
  set(Anchor::kBeforeTip, length - 1);
  set(Anchor::kMiddle, (length + 1) / 2);
  chain.length = length;
}

bool Chains::is_worth_remembering(const Chain& chain) const {
  const auto idle_ms = static_cast<double>(now_ms_ - chain.interval.since_ms);
  return cache_.has_blocks_of(chain.id) ||
         (learnt() && idle_ms < kGapsToRemember * std::exp2(usual_log_gap_));
}

// Returns the id for a new chain: that of a new slot, or the next generation of the oldest chain's.
ChainId Chains::take_slot() {
  if (chains_.size() >= kLeastSlots) {
    auto& most = *std::ranges::max_element(by_recency_, {}, &std::list<uint32_t>::size);
    const Chain& oldest = chains_[most.front()];
    const size_t limit = std::min(max_slots_, cache_.entries() / kEntriesPerChain);
    if (chains_.size() >= limit || !is_worth_remembering(oldest)) {
      most.pop_front();
      for (const Anchor anchor : kAnchors) set_anchor(oldest, anchor, 0);
      unhinted_.erase({oldest.history.session, slot_of(oldest.id)});
      model_.abandon(oldest.interval, now_ms_);
      if (oldest.hinted) model_.abandon(*oldest.hinted, now_ms_);
      return oldest.id + kChainSlots;
    }
  }
  anchors_.add_slot();
  chains_.append();
  return static_cast<ChainId>(chains_.size() - 1);
}

Chains::Chain& Chains::create(std::string_view space) {
  const ChainId id = take_slot();
  Chain& chain = chains_[slot_of(id)] = {};
  chain.id = id;
  chain.space = hash_of_space(space);
  chain.recurrent = settings_.is_recurrent(space);
  chain.tenant = cache_.tenant_of(space);
  if (chain.tenant >= by_recency_.size()) by_recency_.resize(chain.tenant + 1);
  auto& own = by_recency_[chain.tenant];
  chain.place = own.insert(own.end(), slot_of(id));
  return chain;
}

Chains::Chain& Chains::create_first_turn(std::string_view space, size_t new_blocks) {
  Chain& chain = create(space);
  chain.history.turns = 1;
  begin_interval(chain, first_turn_kind(new_blocks));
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

// Compares the chain's gaps with those of all chains.
uint32_t Chains::pace_of(const History& history) const {
  if (history.turns < 2) return kPaces / 2;
  const double pace = (history.log_gap - usual_log_gap_) * kPacesPerOctave + kPaces / 2.0;
  return static_cast<uint32_t>(std::clamp(pace, 0.0, kPaces - 1.0));
}

// A known chain has been asked for again. If the request branches off before the tip, it becomes a
// new chain with the same history, and the old tail is left behind.
Chains::Chain& Chains::record_return(const Anchors::Match& match, std::string_view space,
                                     Keys keys) {
  Chain& old = chains_[match.slot];
  const uint32_t shared = match.anchor == Anchor::kTip         ? old.length
                          : match.anchor == Anchor::kBeforeTip ? old.length - 1
                                                               : (old.length + 1) / 2;
  // An engine asks only for what its own cache lacks, so the keys may start mid-chain.
  const size_t depth = std::max<size_t>(shared, match.at + 1);
  const auto log_gap = std::log2(static_cast<float>(now_ms_ - old.interval.since_ms + 1));
  end_intervals(old, static_cast<double>(match.at + 1) / static_cast<double>(depth));
  if (++returns_ == kLeastReturns) {
    unranked_below_ = chains_.size();
    advance(now_ms_);
  }
  usual_log_gap_ +=
      (log_gap - usual_log_gap_) / static_cast<double>(std::min(returns_, kUsualGapReturns));
  History history = old.history;
  history.log_gap += (log_gap - history.log_gap) *
                     std::max(kGapSmoothing, 1.0F / static_cast<float>(history.turns));
  ++history.turns;

  if (match.anchor != Anchor::kTip) {
    set_anchor(old, Anchor::kMiddle, 0);
    set_anchor(old, match.anchor, 0);
    begin_interval(old, kind_of(kLeftBehind, static_cast<uint32_t>(match.anchor)));
    unhinted_.erase({old.history.session, slot_of(old.id)});
    set_busy(old, false);
  }
  Chain& chain = match.anchor == Anchor::kTip ? old : create(space);
  chain.history = history;
  set_tip(chain, keys, static_cast<uint32_t>(depth + keys.size() - match.at - 1));
  // A pace that rests on one gap is less reliable than one from several, so it has other kinds.
  begin_interval(chain, kind_of(kLaterTurn, (history.turns > 2 ? kPaces : 0) + pace_of(history)));
  return chain;
}

Chains::Request Chains::recognise(std::string_view space, Keys keys) const {
  if (settings_.policy == Policy::kLru) return {space, keys};
  const Anchors::Match found = anchors_.deepest_match(hash_of_space(space), keys);
  return {space, keys, found.slot != 0 ? found.at + 1 : 0};
}

ChainId Chains::ask(const Request& request, bool any_stored, uint64_t now_ms) {
  const auto [space, keys, depth] = request;
  if (settings_.policy == Policy::kLru || keys.empty()) return kNoChain;
  advance(now_ms);
  // Another rank may have asked for the same keys since recognise(), and moved the tip to the last.
  Anchors::Match found = anchors_.match(anchors_.hash(hash_of_space(space), keys.back()));
  found.at = keys.size() - 1;
  if (found.slot == 0) found = anchors_.deepest_match(hash_of_space(space), keys.first(depth));

  Chain* chain = &chains_[found.slot];
  if (found.slot == 0 || found.anchor == Anchor::kCursor) {
    if (!any_stored) return kNoChain;
    chain = &create_first_turn(space, 0);
    set_tip(*chain, keys, static_cast<uint32_t>(keys.size()));
  } else {
    // A router, a scheduler and each rank may all ask for one request.
    const bool repeated = found.anchor == Anchor::kTip && found.at + 1 == keys.size() &&
                          chain->busy && is_being_served(chain->id, now_ms_);
    if (!repeated) chain = &record_return(found, space, keys);
  }
  chain->asked_ms = now_ms_;
  set_busy(*chain, true);
  return chain->id;
}

void Chains::answered(ChainId id, size_t found, Keys missing) {
  Chain* chain = find(id);
  if (chain == nullptr) return;
  chain->to_fetch = static_cast<uint32_t>(found);
  chain->declined = false;
  chain->to_store = static_cast<uint32_t>(missing.size());
  set_anchor(*chain, Anchor::kCursor,
             missing.empty() ? 0 : anchors_.hash(chain->space, missing.front()));
  if (chain->history.turns == 1) chain->interval.kind = first_turn_kind(missing.size());
}

ChainId Chains::expect(ChainId id, std::string_view space, uint64_t now_ms) {
  if (settings_.policy == Policy::kLru) return kNoChain;
  advance(now_ms);
  Chain* chain = find(id);
  if (chain == nullptr) chain = &create_first_turn(space, 0);
  set_busy(*chain, true);
  return chain->id;
}

bool Chains::is_being_served(ChainId id, uint64_t now_ms) const {
  const Chain& chain = chains_[slot_of(id)];
  return id != kNoChain && chain.id == id && chain.asked_ms != 0 &&
         now_ms < chain.asked_ms + kServingMs;
}

void Chains::fetched(ChainId id, size_t blocks) {
  Chain* chain = find(id);
  if (chain == nullptr) return;
  if (!learnt() && chain->used != serial_) {
    chain->used = ++serial_;
    chain->busy_ms = now_ms_;
    publish(*chain);
  }
  if (chain->to_fetch == 0) return;
  chain->to_fetch -= std::min<size_t>(chain->to_fetch, blocks);
  if (chain->to_fetch == 0 && chain->to_store == 0) set_busy(*chain, false);
}

ChainId Chains::begin_put(const Put& put, uint64_t session, ChainId owner, bool rooted,
                          bool may_decline, uint64_t now_ms) {
  if (settings_.policy == Policy::kLru || put.keys.empty()) return kNoChain;
  advance(now_ms);
  const uint64_t space = hash_of_space(put.space);
  const auto awaits = [&](const Anchors::Match& match) { return chains_[match.slot].to_store > 0; };
  const auto above =
      put.parent ? anchors_.match(anchors_.hash(space, *put.parent)) : Anchors::Match{};
  auto found = anchors_.match(anchors_.hash(space, put.keys.front()));
  if (!awaits(found)) found = awaits(above) ? above : anchors_.deepest_match(space, put.keys);

  Chain* chain = nullptr;
  if (awaits(found)) {
    chain = &chains_[found.slot];
    if (may_decline) declinable_ = chain->id;
  } else if (is_being_served(owner, now_ms_)) {
    chain = find(owner);
  } else if (found.slot != 0 && found.anchor != Anchor::kCursor) {
    chain = &record_return(found, put.space, put.keys);
  } else if (above.slot != 0 && above.anchor == Anchor::kTip) {
    // The engine had the prefix: the chain is alive, but keeping it has gained nothing so far.
    chain = &chains_[above.slot];
    end_intervals(*chain, 0);
    uint32_t kind = chain->interval.kind;
    if (kind < kind_of(kLaterTurn, 0)) kind = first_turn_kind(chain->length + put.keys.size());
    begin_interval(*chain, rooted ? kind : kind_of(kBroken, 0));
    chain->grows = true;
  } else {
    chain = &create_first_turn(put.space, put.keys.size());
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

bool Chains::declined() {
  const Chain* chain = find(declinable_);
  return chain != nullptr && chain->declined;
}

void Chains::yield_in_put(WriteLock& lock) {
  const ChainId own = std::exchange(declinable_, kNoChain);
  lock.yield();
  declinable_ = own;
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
    const uint64_t last = anchors_.hash(chain->space, taken.back());
    if (last == anchors_.get(slot_of(id), Anchor::kTip)) chain->to_store = chain->to_fetch = 0;
    set_anchor(*chain, Anchor::kCursor, chain->to_store > 0 ? last : 0);
  }
  if (chain->to_store == 0 && chain->to_fetch == 0) set_busy(*chain, false);
}

void Chains::hint(uint64_t session, Hint hint, uint64_t now_ms) {
  advance(now_ms);
  for (auto at = unhinted_.lower_bound({session, 0}); at != unhinted_.end() && at->first == session;
       at = unhinted_.erase(at)) {
    Chain& chain = chains_[at->second];
    const Family family = hint == Hint::kToolCall ? kAfterTool : kAfterPerson;
    const uint32_t member = chain.history.turns > 1 ? pace_of(chain.history) : kPaces;
    chain.hinted = model_.begin(kind_of(family, member), now_ms_);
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

}  // namespace ctxmem
