#pragma once

#include <memory>

#include "index/entry.h"
#include "types/block.h"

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
  // Whether a get of spans had to load blocks that will probably be evicted before their next span.
  bool crowded() const { return crowded_; }
  // From now on, sizes and pieces cover only that part of each block.
  void narrow(const Portion& portion);

 protected:
  Lease() = default;

 private:
  friend class Store;
  // A pinned entry that has no payload yet, and the space for it.
  struct Allocation {
    EntryId id;
    uint32_t block;  // its number in the lease
    uint32_t size;
    Arena::Run run;
  };
  // What the store takes back when the handle goes.
  struct Claims {
    Store* store;
    std::vector<EntryId> pinned;
    std::vector<Allocation> reserved;
  };
  struct Release {
    void operator()(Claims* claims) const;
  };

  void add(Status status, uint32_t size = 0) {
    statuses_.push_back(status);
    sizes_.push_back(size);
    first_piece_.push_back(pieces_.size());
  }
  // Allocates room for that many blocks, so that the store need not do it under its lock.
  void expect(size_t blocks) {
    statuses_.reserve(blocks);
    sizes_.reserve(blocks);
    pieces_.reserve(blocks);
    first_piece_.reserve(blocks + 1);
  }

  std::vector<Status> statuses_;
  std::vector<uint32_t> sizes_;
  std::vector<Bytes> pieces_;
  std::vector<size_t> first_piece_{0};
  std::unique_ptr<Claims, Release> claims_;
  bool crowded_ = false;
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

}  // namespace ctxmem
