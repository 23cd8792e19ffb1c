#include "simulate/simulator.h"

#include <algorithm>

namespace ctxmem {
namespace {

constexpr std::string_view kSpace = "trace";
constexpr uint32_t kBlockBytes = Arena::kGranule;
constexpr SegmentId kSegment = 1;
constexpr size_t kWindow = 4096;  // keys per call, as on the wire

}  // namespace

Simulator::Simulator(Forest forest, const Settings& settings)
    : forest_(std::move(forest)), flash_blocks_(settings.flash_blocks) {
  for (size_t i = 0; i < settings.engines; ++i) {
    engines_.push_back(make_store(settings.hbm_blocks, Policy::kLru));
  }
  node_ = make_store(settings.dram_blocks, settings.policy);
  if (node_ && flash_blocks_ > 0) {
    flash_ = &node_->tier_port();
    flash_->enable();
    flash_->add_segment(kSegment, 1, Tier::kFlash);
  }
}

std::unique_ptr<Store> Simulator::make_store(size_t blocks, Policy policy) {
  if (blocks == 0) return nullptr;
  // Cap the capacity at what the trace can use, to save memory. The cap is twice the trace's size,
  // since write-behind may use only half of the capacity.
  const Store::Settings settings{.capacity = std::min(blocks, 2 * forest_.size() + 2) * kBlockBytes,
                                 .max_blocks = forest_.size() + 2,
                                 .prefetch_on_lookup = false,
                                 .retention = {.policy = policy},
                                 .verify_duplicates = false};
  return std::make_unique<Store>(settings, [this] { return now_ms_; });
}

void Simulator::advance(int64_t time_ms) {
  const auto set_clock = [&](int64_t ms) {
    now_ms_ = std::max(now_ms_, static_cast<uint64_t>(std::max<int64_t>(ms, 0)) + 1);
  };
  for (; !hints_.empty() && std::get<0>(hints_.top()) <= time_ms; hints_.pop()) {
    const auto [at_ms, session, hint] = hints_.top();
    set_clock(at_ms);
    node_->session_call(std::to_string(session),
                        hint == 1 ? SessionAction::kToolCall : SessionAction::kPerson);
  }
  set_clock(time_ms);
}

Simulator::Outcome Simulator::play(const Request& request) {
  if (request.engine < 0 || request.engine >= std::ssize(engines_)) {
    throw std::invalid_argument("no such engine");
  }
  advance(request.time_ms);
  keys_ = forest_.keys_to(request.leaf);

  Outcome outcome;
  size_t held = 0;
  if (Store* hbm = engines_[request.engine].get()) {
    held = hbm->lookup(kSpace, keys_);
    outcome.hbm_hits = static_cast<int64_t>(held);
    put(*hbm, held, {});
  }
  if (!node_) return outcome;
  const Keys wanted = Keys(keys_).subspan(held);
  const size_t found = node_->lookup(kSpace, wanted);
  get(wanted.first(found), outcome);
  Label label;
  if (request.session >= 0) label.session = std::to_string(request.session);
  outcome.flash_writes = put(*node_, held + found, label);
  if (request.session >= 0 && request.hint != 0) {
    hints_.emplace(request.hint_ms, request.session, request.hint);
  }
  return outcome;
}

void Simulator::get(Keys keys, Outcome& outcome) {
  while (!keys.empty()) {
    const Lease lease = node_->read(kSpace, keys.first(std::min(keys.size(), kWindow)));
    // With no timeout, a block that has to be loaded is reported as late.
    const auto cold = std::ranges::count(lease.statuses(), Status::kBusy);
    outcome.dram_hits += std::ranges::count(lease.statuses(), Status::kOk);
    outcome.flash_hits += cold;
    if (cold > 0 && flash_->counters().at("loading_bytes") > 0) {
      const auto batch = flash_->take_faults(Tier::kFlash, kWindow * kBlockBytes, kWindow);
      flash_->loaded(*batch, std::vector(batch->rows.size(), TierPort::Outcome::kFilled));
    }
    keys = keys.subspan(lease.count());
  }
}

int64_t Simulator::put(Store& store, size_t first, const Label& label) {
  int64_t written = 0;
  sizes_.resize(kWindow, kBlockBytes);
  while (first < keys_.size()) {
    const size_t count = std::min(keys_.size() - first, kWindow);
    const auto parent = first > 0 ? std::optional(keys_[first - 1]) : std::nullopt;
    Reservation reservation =
        store.reserve({kSpace, label, true, parent, Keys(keys_).subspan(first, count),
                       std::span(sizes_).first(count)},
                      {});
    store.commit(reservation);
    first += reservation.count();
    if (flash_ && &store == node_.get()) written += write_behind();
  }
  return written;
}

int64_t Simulator::write_behind() {
  int64_t written = 0;
  while (const auto batch = flash_->take_dirty(kWindow * kBlockBytes, kWindow, {})) {
    for (Row& row : batch->rows) row.length = 1;
    flash_->written(*batch, kSegment, batch->rows);
    written += std::ssize(batch->rows);
    on_flash_ += batch->rows.size();
    if (on_flash_ > flash_blocks_) on_flash_ -= flash_->trim(UINT64_MAX, on_flash_ - flash_blocks_);
  }
  return written;
}

}  // namespace ctxmem
