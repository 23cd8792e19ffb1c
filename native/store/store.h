#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>

#include "store/catalog.h"

namespace ctxmem {

class Store;

// Blocks that a transfer is using. Their memory stays put until the handle is gone.
class Lease {
 public:
  Lease(Lease&& other) noexcept = default;
  Lease& operator=(Lease&&) = delete;
  ~Lease() = default;

  // May be fewer than were asked for: the caller asks again for the rest.
  size_t count() const { return statuses_.size(); }
  std::span<const Status> statuses() const { return statuses_; }
  std::span<const uint32_t> sizes() const { return sizes_; }
  // Where block i lies in the arena; empty unless there is payload to move.
  std::span<const Bytes> pieces(size_t i) const {
    return std::span(pieces_).subspan(first_piece_[i], first_piece_[i + 1] - first_piece_[i]);
  }
  std::span<const Bytes> all_pieces() const { return pieces_; }

 protected:
  Lease() = default;

 private:
  friend class Store;
  // What the store takes back, in one step, when the handle goes.
  struct Claim {
    EntryId id;
    uint32_t block;
    uint32_t size;
    std::optional<Arena::Run> reserved;
  };
  struct Claims {
    Store* store;
    std::vector<Claim> list;
  };
  struct Release {
    void operator()(Claims* claims) const;
  };

  void add(Status status, uint32_t size = 0);

  std::vector<Status> statuses_;
  std::vector<uint32_t> sizes_;
  std::vector<Bytes> pieces_;
  std::vector<size_t> first_piece_{0};
  std::unique_ptr<Claims, Release> claims_;
};

// Space for the blocks of a put that are kWanted. Nobody sees them before Store::commit, and
// without it they vanish. Two writers of one key each get space; the first to commit wins.
class Reservation : public Lease {
 public:
  const Receipt& receipt() const { return receipt_; }

 private:
  friend class Store;
  Label label_;
  Receipt receipt_;
};

// The block cache. Thread-safe; one lock, taken once a batch, and never held while bytes move.
class Store {
 public:
  struct Settings {
    size_t capacity = 0;
    size_t max_blocks = 50'000'000;
  };
  using Clock = std::function<uint64_t()>;  // milliseconds, never going back
  using Counters = std::map<std::string, uint64_t>;

  // The blocks that share a namespace and a label.
  struct Group {
    std::string space;
    Label label;
    uint64_t blocks = 0;
    uint64_t bytes = 0;
  };

  Store(const Settings& settings, Clock clock);

  // These three count as a use of what they find.
  size_t lookup(std::string_view space, Keys keys);
  std::vector<Status> exists(std::string_view space, Keys keys);
  Lease read(std::string_view space, Keys keys);

  // Waits up to `patience` for other transfers to give back space.
  Reservation reserve(const Put& put, Millis patience);
  void commit(Reservation& reservation);

  // Drops expired blocks from the next part of the index. Others never see them in any case.
  void sweep();

  std::vector<Group> groups();
  Counters counters();
  Bytes memory() const { return catalog_.arena.memory(); }

 private:
  friend class Lease;
  using Lock = std::unique_lock<std::mutex>;
  struct Traffic {
    uint64_t looked_up = 0;
    uint64_t lookup_hits = 0;
    uint64_t hits = 0;
    uint64_t misses = 0;
    uint64_t stored = 0;
    uint64_t duplicates = 0;
    uint64_t refused = 0;
  };

  std::vector<EntryId> find_all(std::string_view space, Keys keys) const;
  void reserve_some(const Put& put, bool last_try, Reservation& out);
  void refuse(const Put& put, Status why, Reservation& out);
  void claim(Lease& lease, EntryId id, uint32_t size, std::optional<Arena::Run> reserved);
  void release(const Lease::Claims& claims);
  template <typename Visit>
  void scan(Visit visit);

  Clock clock_;
  std::mutex mutex_;
  std::condition_variable released_;
  Catalog catalog_;
  Traffic traffic_;
  size_t leases_ = 0;  // that hold a claim
  uint64_t reserved_bytes_ = 0;
  EntryId next_to_sweep_ = 1;
};

}  // namespace ctxmem
