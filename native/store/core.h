#pragma once

#include <condition_variable>
#include <functional>

#include "cache/scoped_pin.h"
#include "cache/session_pins.h"
#include "store/eraser.h"
#include "tiering/load_queue.h"
#include "tiering/write_behind.h"

namespace ctxmem {

// A block matches if it has every property that is set.
struct BlockFilter {
  std::optional<std::string> session{};
  std::optional<std::string> salt{};
  std::optional<std::set<std::string, std::less<>>> spaces{};
  std::optional<std::string> tenant{};
};

// The state that the store's two interfaces share: Store, for clients, and TierPort, for cold
// tiers.
struct StoreCore {
  using Clock = std::function<uint64_t()>;  // milliseconds, never going back

  StoreCore(Catalog::Settings settings, uint64_t pin_quota, Clock clock)
      : clock(std::move(clock)), catalog(std::move(settings)), session_pins(catalog, pin_quota) {}

  void wake_tier_readers() USES_POLICY;
  // Queues a resident block for write-behind, unless it has a cold copy or is on its way to one.
  void persist(EntryId id) WRITES_INDEX;

  // Finds the next label that matches, in the order of Names::labels(), and stores its key in
  // `after`. It yields the lock while it searches.
  template <typename Lock>
  std::optional<LabelId> next_label(Lock& held, const BlockFilter& filter,
                                    std::optional<Names::LabelKey>& after) READS_INDEX;

  // Finds the stored blocks of [first, end) that satisfy `picks`, under a ReadLock. Then it calls
  // change(id) under a WriteLock for each that still does.
  template <typename Picks, typename Change>
  void change_where(EntryId first, EntryId end, Picks picks, Change change)
      EXCLUDES(may::read_index);

  const Clock clock;
  StoreLock lock;
  std::condition_variable_any changed;  // for requests: space, a load or a sync has come
  std::condition_variable_any to_write;
  std::condition_variable_any to_sync;
  std::array<std::condition_variable_any, kTiers> to_read;
  Catalog catalog;
  WriteBehind dirty{catalog};
  LoadQueue loads{catalog};
  SessionPins session_pins;
  Eraser eraser{catalog, changed};
};

template <typename Lock>
std::optional<LabelId> StoreCore::next_label(Lock& held, const BlockFilter& filter,
                                             std::optional<Names::LabelKey>& after) {
  const Names& names = catalog.index.names;
  const bool by_salt = !filter.session && filter.salt && !filter.salt->empty();
  for (;; held.yield()) {
    auto at = by_salt ? names.next_with_salt(*filter.salt, after)
              : after ? names.labels().upper_bound(*after)
                      : names.labels().begin();
    for (size_t i = 1; at != names.labels().end(); ++i) {
      const auto& [tenant, space_id, label] = at->first;
      const std::string& space = *names.space(space_id).name;
      const bool matches = (!filter.session || filter.session == label.session) &&
                           (!filter.salt || filter.salt == label.salt) &&
                           (!filter.spaces || filter.spaces->contains(space)) &&
                           (!filter.tenant || filter.tenant == catalog.tenants.name_in(space));
      if (matches || i == StoreLock::kStep) {
        after = at->first;
        if (matches) return at->second;
        break;
      }
      if (filter.session && filter.session != label.session) {
        at = names.first_label(tenant + (label.session > *filter.session ? 1 : 0), *filter.session);
      } else if (by_salt) {
        at = names.next_with_salt(*filter.salt, at->first);
      } else {
        ++at;
      }
    }
    if (at == names.labels().end()) return std::nullopt;
  }
}

template <typename Picks, typename Change>
void StoreCore::change_where(EntryId first, EntryId end, Picks picks, Change change) {
  const auto wanted = [&](EntryId id) READS_INDEX {
    return catalog.index[id].stored() && picks(catalog.index[id]);
  };
  for (std::vector<EntryId> picked; first < end; picked.clear()) {
    {
      ReadLock reading(lock);
      end = std::min(end, catalog.index.end());
      for (; first < end && picked.size() < StoreLock::kStep; ++first) {
        if (wanted(first)) picked.push_back(first);
        reading.yield();
      }
    }
    if (picked.empty()) return;
    const WriteLock writing(lock);
    for (const EntryId id : picked) {
      if (wanted(id)) change(id);
    }
  }
}

}  // namespace ctxmem
