#include "server/connection_table.h"

#include <algorithm>

namespace ctxmem {
namespace {

using wire::Purpose;

// A connection gets at least this long to greet, even while others wait to be accepted.
constexpr Millis kTimeToGreet{500};

// How long a connection must have been idle before it gives way to a new one.
Millis idle_time_before_eviction(Purpose victim, bool for_spare) {
  // The first release never closes its extra connections. A request of its own that crosses an
  // eviction misses, so its connections are left alone while they may be in use.
  if (victim == Purpose::kUnstated) return Millis(for_spare ? 5000 : 1000);
  return for_spare ? Millis::max() : Millis(50);
}

}  // namespace

ConnectionTable::Entry::Entry(ConnectionTable& table, Socket socket)
    : connection_(std::move(socket), table.services_,
                  [this, &table](const Authenticator::Principal& principal, Purpose purpose) {
                    table.admit(*this, principal, purpose);
                  }) {}

bool ConnectionTable::Entry::serve(const std::function<void()>& rearm) {
  {
    const MutexLock lock(mutex_);
    if (evicted_) return false;
    idle_since_ = kBusy;
  }
  if (!connection_.serve()) return false;
  const MutexLock lock(mutex_);
  idle_since_ = Steady::now();
  rearm();
  return true;
}

// The shutdown wakes a worker, which then removes the entry.
bool ConnectionTable::Entry::evict_if_idle() {
  const MutexLock lock(mutex_);
  if (idle_since_.load() == kBusy || connection_.socket().readable()) return false;
  evicted_ = true;
  connection_.evict();
  return true;
}

bool ConnectionTable::make_room() {
  const MutexLock lock(mutex_);
  const size_t open = admitted_ + diagnosis_.entries.size() + unadmitted_.entries.size();
  if (open < max_connections_ + kHeadroom) return true;
  // The other groups are bounded, so this one is not empty.
  Entry& oldest = **std::ranges::min_element(
      unadmitted_.entries, {}, [](const Entry* entry) { return entry->connection_.accepted(); });
  if (Steady::now() < oldest.connection_.accepted() + kTimeToGreet) return false;
  if (!oldest.evict_if_idle()) oldest.connection_.socket().interrupt();
  leave(oldest);
  ++evictions_;
  return true;
}

ConnectionTable::Entry* ConnectionTable::add(Socket socket) {
  auto owned = std::make_unique<Entry>(*this, std::move(socket));
  Entry* const entry = owned.get();
  const MutexLock lock(mutex_);
  if (closed_) return nullptr;
  entries_.emplace(entry, std::move(owned));
  join(*entry, unadmitted_);
  return entry;
}

void ConnectionTable::remove(Entry& entry) {
  std::unique_ptr<Entry> owned;  // Unmapping a client's memory is slow, so it outlasts the lock.
  const MutexLock lock(mutex_);
  leave(entry);
  owned = std::move(entries_.extract(&entry).mapped());
}

void ConnectionTable::admit(Entry& entry, const Authenticator::Principal& principal,
                            Purpose purpose) {
  if (principal.role == Grant::Role::kOperator || purpose == Purpose::kGreeting) return;
  const MutexLock lock(mutex_);
  if (entry.group_ == nullptr) throw Broken("the connection was evicted while it greeted");
  Group* group = &tenants_[{principal.role, principal.tenant}];
  const size_t tenant_limit =
      principal.role == Grant::Role::kTenant ? principal.max_connections.load() : SIZE_MAX;
  const bool spare = purpose == Purpose::kSpare;
  if (purpose == Purpose::kDiagnosis &&
      (diagnosis_.entries.size() < kDiagnosisReserve || evict_from(diagnosis_, false))) {
    group = &diagnosis_;
  } else if (spare && (spares_ >= max_connections_ / 2 || group->spares >= tenant_limit / 2)) {
    refuse(spare, "spare connections have taken their half of max_connections");
  } else if (group->entries.size() >= tenant_limit) {
    if (!evict_from(*group, spare)) refuse(spare, "the tenant has reached its max_connections");
  } else if (admitted_ >= max_connections_ && !evict_fairly(*group, spare)) {
    refuse(spare, "the node has reached max_connections");
  }
  leave(entry);
  entry.purpose_ = purpose;
  join(entry, *group);
}

// A client that is refused a spare connection loses nothing but speed, so that is not reported.
void ConnectionTable::refuse(bool spare, const char* why) {
  if (!spare) {
    ++refusals_;
    services_.journal.write(Journal::kWarning, std::string("refused a client: ") + why);
  }
  throw NodeFull(why);
}

// Spare connections go first, and of each kind the one that has been idle for longest.
bool ConnectionTable::evict_from(Group& group, bool for_spare) {
  const auto now = Steady::now();
  std::vector<std::tuple<bool, Steady::time_point, Entry*>> candidates;
  for (Entry* entry : group.entries) {
    const Steady::time_point since = entry->idle_since_;
    if (since < now && std::chrono::floor<Millis>(now - since) >=
                           idle_time_before_eviction(entry->purpose_, for_spare)) {
      candidates.emplace_back(entry->purpose_ != Purpose::kSpare, since, entry);
    }
  }
  while (!candidates.empty()) {
    const auto best = std::ranges::min_element(candidates);
    if (Entry& victim = *std::get<Entry*>(*best); victim.evict_if_idle()) {
      leave(victim);
      ++evictions_;
      return true;
    }
    candidates.erase(best);
  }
  return false;
}

// A tenant takes a place only from itself, or from a tenant that has more connections.
bool ConnectionTable::evict_fairly(Group& own, bool for_spare) {
  std::vector<Group*> groups;
  for (auto& [name, group] : tenants_) {
    if (&group == &own || group.entries.size() > own.entries.size()) groups.push_back(&group);
  }
  std::ranges::sort(groups, std::greater(), [](Group* group) { return group->entries.size(); });
  for (Group* group : groups) {  // NOLINT(readability-use-anyofallof): a lambda loses the lock
    if (evict_from(*group, for_spare)) return true;
  }
  return false;
}

bool ConnectionTable::counts_towards_limit(const Group& group) const {
  return &group != &unadmitted_ && &group != &diagnosis_;
}

void ConnectionTable::join(Entry& entry, Group& group) {
  const size_t spare = entry.purpose_ == Purpose::kSpare ? 1 : 0;
  group.entries.insert(&entry);
  entry.group_ = &group;
  group.spares += spare;
  spares_ += spare;
  admitted_ += counts_towards_limit(group) ? 1 : 0;
}

void ConnectionTable::leave(Entry& entry) {
  if (entry.group_ == nullptr) return;
  Group& group = *std::exchange(entry.group_, nullptr);
  const size_t spare = entry.purpose_ == Purpose::kSpare ? 1 : 0;
  group.entries.erase(&entry);
  group.spares -= spare;
  spares_ -= spare;
  admitted_ -= counts_towards_limit(group) ? 1 : 0;
}

void ConnectionTable::interrupt_unauthorized(Steady::time_point accepted_before) {
  const MutexLock lock(mutex_);
  for (const auto& [entry, owned] : entries_) {
    const ServerConnection& connection = entry->connection_;
    if (connection.unauthorized_since(accepted_before)) connection.socket().interrupt();
  }
}

void ConnectionTable::close() {
  const MutexLock lock(mutex_);
  closed_ = true;
  for (const auto& [entry, owned] : entries_) entry->connection_.socket().interrupt();
}

void ConnectionTable::clear() {
  const MutexLock lock(mutex_);
  for (const auto& [entry, owned] : entries_) leave(*entry);
  entries_.clear();
}

Store::Counters ConnectionTable::counters() {
  const MutexLock lock(mutex_);
  return {{"connections", entries_.size()},
          {"evicted_connections_total", evictions_},
          {"refused_connections_total", refusals_}};
}

}  // namespace ctxmem
