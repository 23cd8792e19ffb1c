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
    : forest_(std::move(forest)),
      flash_blocks_(settings.flash_blocks),
      node_(store_settings(settings), [this] { return now_ms_; }) {
  if (flash_blocks_ > 0) {
    flash_ = &node_.tier_port();
    flash_->enable();
    flash_->add_segment(kSegment, 1, Tier::kFlash);
  }
}

Store::Settings Simulator::store_settings(const Settings& settings) const {
  if (settings.dram_blocks == 0) throw std::invalid_argument("a node needs DRAM");
  // Cap the capacity at what the trace can use, to save memory. The cap is twice the trace's size,
  // since write-behind may use only half of the capacity.
  return {.capacity = std::min(settings.dram_blocks, 2 * forest_.size() + 2) * kBlockBytes,
          .max_blocks = forest_.size() + 2,
          .prefetch_on_lookup = false,
          .retention = {.policy = settings.policy},
          .verify_duplicates = false};
}

void Simulator::advance(int64_t time_ms) {
  const auto set_clock = [&](int64_t ms) {
    now_ms_ = std::max(now_ms_, static_cast<uint64_t>(std::max<int64_t>(ms, 0)) + 1);
  };
  for (; !hints_.empty() && std::get<0>(hints_.top()) <= time_ms; hints_.pop()) {
    const auto [at_ms, session, hint] = hints_.top();
    set_clock(at_ms);
    node_.session_call(std::to_string(session),
                       hint == 1 ? SessionAction::kToolCall : SessionAction::kPerson);
  }
  set_clock(time_ms);
}

Simulator::Outcome Simulator::play(const Request& request) {
  advance(request.time_ms);
  keys_ = forest_.keys_to(request.leaf);
  if (request.hbm_hits < 0 || request.hbm_hits > std::ssize(keys_)) {
    throw std::invalid_argument("HBM cannot hit more blocks than the request has");
  }

  Outcome outcome;
  const auto held = static_cast<size_t>(request.hbm_hits);
  const Keys wanted = Keys(keys_).subspan(held);
  const size_t found = node_.lookup(kSpace, wanted);
  get(wanted.first(found), outcome);
  Label label;
  if (request.session >= 0) label.session = std::to_string(request.session);
  outcome.flash_writes = put(held + found, label);
  if (request.session >= 0 && request.hint != 0) {
    hints_.emplace(request.hint_ms, request.session, request.hint);
  }
  return outcome;
}

void Simulator::get(Keys keys, Outcome& outcome) {
  while (!keys.empty()) {
    const Lease lease = node_.read(kSpace, keys.first(std::min(keys.size(), kWindow)));
    // With no timeout, a block that has to be loaded is reported as late.
    const auto cold = std::ranges::count(lease.statuses(), Status::kBusy);
    outcome.dram_hits += std::ranges::count(lease.statuses(), Status::kOk);
    outcome.flash_hits += cold;
    if (cold > 0 && flash_->counters().at("loading_bytes") > 0) {
      const auto batch = flash_->take_loads(Tier::kFlash, kWindow * kBlockBytes, kWindow);
      flash_->loaded(*batch, std::vector(batch->rows.size(), TierPort::Outcome::kFilled));
    }
    keys = keys.subspan(lease.count());
  }
}

int64_t Simulator::put(size_t first, const Label& label) {
  int64_t written = 0;
  sizes_.resize(kWindow, kBlockBytes);
  while (first < keys_.size()) {
    const size_t count = std::min(keys_.size() - first, kWindow);
    const auto parent = first > 0 ? std::optional(keys_[first - 1]) : std::nullopt;
    Reservation reservation =
        node_.reserve({kSpace, label, true, parent, Keys(keys_).subspan(first, count),
                       std::span(sizes_).first(count)},
                      {});
    node_.commit(reservation);
    first += reservation.count();
    if (flash_) written += write_behind();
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
