#include "client/rdma_links.h"

#include <algorithm>

namespace ctxmem {
namespace {

// A failed try keeps one of the node's workers for half a second, so ports that have never reached
// each other are seldom tried.
constexpr Millis kFirstLinkPause{500};
constexpr Millis kLongestPauseOfKnownLink{8000};
constexpr Millis kLongestPauseOfUnknownLink{600'000};

}  // namespace

std::string Link::describe() const {
  return local.describe() + (remote == wire::Gid{} ? "" : " to " + rdma::text_of(remote));
}

void Links::update(const std::vector<rdma::PortPair>& pairs, const rdma::Ports::Snapshot& ports) {
  const MutexLock lock(mutex_);
  std::vector<Entry> next;
  for (const rdma::PortPair& pair : pairs) {
    const auto& device = ports.devices.at(pair.local.device);
    const auto known = std::ranges::find_if(entries_, [&](const Entry& entry) {
      return entry.link->device == device && entry.link->local == pair.local &&
             entry.link->remote == pair.remote;
    });
    Entry& entry = next.emplace_back(
        known != entries_.end() ? *known
                                : Entry{Pointer(new Link{pair.local, pair.remote, device})});
    entry.rank = pair.rank;
    entry.nearest_address = pair.nearest_address;
  }
  for (const Entry& entry : entries_) {
    if (std::ranges::count(next, entry.link, &Entry::link) == 0) entry.link->preferred = false;
  }
  entries_ = std::move(next);
  choose_preferred();
}

void Links::choose_preferred() {
  const auto best = std::ranges::find(entries_, State::kWorking, &Entry::state);
  best_rank_ = best != entries_.end() ? best->rank : INT32_MAX;
  for (const Entry& entry : entries_) {
    entry.link->preferred = entry.state == State::kWorking && entry.rank == best_rank_;
  }
}

Links::Pointer Links::next(bool untried) {
  const std::vector<Pointer> best = preferred();
  const MutexLock lock(mutex_);
  if (!best.empty()) return best[turn_++ % best.size()];
  for (const bool nearest_address : {true, false}) {
    for (const Entry& entry : entries_) {
      if (untried && entry.state == State::kUntried && entry.nearest_address == nearest_address) {
        return entry.link;
      }
    }
  }
  return nullptr;
}

Links::Pointer Links::due() {
  const auto now = Steady::now();
  const MutexLock lock(mutex_);
  const auto turn = [](const Entry& entry) {
    return std::pair(!entry.nearest_address, entry.retry_at);
  };
  const Entry* first = nullptr;
  for (const Entry& entry : entries_) {
    if (entry.state == State::kWorking || entry.rank > best_rank_ || entry.retry_at > now) continue;
    if (first == nullptr || turn(entry) < turn(*first)) first = &entry;
  }
  return first != nullptr ? first->link : nullptr;
}

std::vector<Links::Pointer> Links::preferred() {
  std::vector<Pointer> links = hopeful();
  std::erase_if(links, [](const Pointer& link) { return !link->preferred; });
  return links;
}

std::vector<Links::Pointer> Links::hopeful() {
  std::vector<Pointer> links;
  const MutexLock lock(mutex_);
  for (const Entry& entry : entries_) {
    if (entry.state != State::kFailed && entry.rank <= best_rank_) links.push_back(entry.link);
  }
  return links;
}

Links::Entry* Links::find(const Pointer& link) {
  const auto found = std::ranges::find(entries_, link, &Entry::link);
  return found != entries_.end() ? &*found : nullptr;
}

bool Links::note_working(const Pointer& link) {
  const MutexLock lock(mutex_);
  Entry* const entry = find(link);
  if (entry == nullptr || entry->state == State::kWorking) return false;
  entry->state = State::kWorking;
  entry->has_worked = true;
  grown_at_ = Steady::now();
  entry->pause = Millis(0);
  choose_preferred();
  return true;
}

bool Links::note_failure(const Pointer& link) {
  const MutexLock lock(mutex_);
  Entry* const entry = find(link);
  if (entry == nullptr) return false;
  entry->pause =
      std::clamp(2 * entry->pause, kFirstLinkPause,
                 entry->has_worked ? kLongestPauseOfKnownLink : kLongestPauseOfUnknownLink);
  entry->retry_at = Steady::now() + entry->pause;
  const bool was_working = std::exchange(entry->state, State::kFailed) == State::kWorking;
  choose_preferred();
  return was_working;
}

}  // namespace ctxmem
